//! The architectures that are built for, by Debian's names.

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// As Rust, GCC and QEMU name it.
    pub fn cpu(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// A program of its toolchain, such as `gcc`.
    pub fn tool(self, name: &str) -> String {
        format!("{}-linux-gnu-{name}", self.cpu())
    }

    /// Where Debian's cross toolchain has its libraries.
    pub fn cross_libraries(self) -> Option<String> {
        (self != Self::NATIVE).then(|| format!("/usr/{}-linux-gnu/lib", self.cpu()))
    }
}
