//! Boots a guest under QEMU, and judges how it ended.
//!
//! The guest's three serial ports carry the kernel's console, the job's output and the job's exit status.

use std::{
    fs::{self, File},
    io,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};

use super::kernel::Kernel;
use crate::arch::Arch;

const KVM: [&str; 4] = ["-accel", "kvm", "-cpu", "host"];
/// To attach a probe, the kernel puts a breakpoint in its own code for a moment. With a thread for
/// each core, Debian 12's QEMU can go on running its translation of that, which kills the guest.
/// The processor is a plain one: on `max` the kernel copies with `rep movsb`, a byte at a time here.
const TCG: [&str; 4] = ["-accel", "tcg,thread=single", "-cpu", "qemu64"];
/// The processor is that of Graviton 2. `max` has pointer authentication, which is very slow to emulate.
const TCG_OF_ARM: [&str; 4] = ["-accel", "tcg,thread=single", "-cpu", "neoverse-n1"];
/// A panic reboots at once, and `-no-reboot` makes that QEMU's exit.
const COMMAND_LINE: &str = "console=ttyS0 loglevel=5 panic=-1 oops=panic systemd.show_status=error";
/// These kernel options make an emulated guest faster. With them, QEMU need not translate a program again
/// for each run, flush its TLB at each system call, run the mitigations for speculative execution, or
/// emulate a device to tell the time.
const FOR_SPEED: &str = "norandmaps kpti=0 mitigations=off tsc=reliable";
const KVM_TEST_TIMEOUT: Duration = Duration::from_secs(5);
/// This much of the guest's console is shown after a failure.
const CONSOLE_LINES: usize = 60;

pub fn boot(kernel: &Kernel, initramfs: &Path, scratch: &Path, timeout: Duration) -> Result<()> {
    let accelerator = match kernel.arch {
        _ if kernel.arch == Arch::NATIVE && kvm_works(kernel) => KVM,
        Arch::Amd64 => TCG,
        Arch::Arm64 => TCG_OF_ARM,
    };
    eprintln!("Booting Linux {} with {}", kernel.release, accelerator[1]);
    let mut command =
        qemu(kernel, accelerator, &["file,path=console", "stdio", "file,path=status"]);
    if kernel.has_9p {
        fs::create_dir(scratch.join("share"))?;
        command.args(["-virtfs", "local,path=share,mount_tag=share,security_model=none"]);
    }
    let mut child = command
        .current_dir(scratch)
        .arg("-initrd")
        .arg(initramfs)
        // Not inherited, because QEMU would make our own output non-blocking.
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run QEMU, from Debian's qemu-system-x86 or qemu-system-arm")?;
    let mut output = child.stdout.take().context("QEMU has no output")?;
    let ended = thread::scope(|scope| {
        scope.spawn(move || io::copy(&mut output, &mut io::stdout()));
        wait_or_kill(&mut child, timeout)
    })?;

    let read = |name| fs::read(scratch.join(name)).unwrap_or_default();
    let console = read("console");
    let status = read("status");
    let console = String::from_utf8_lossy(&console);
    let failure = match (ended, String::from_utf8_lossy(&status).trim()) {
        (None, _) => anyhow!("the guest was still running after {timeout:?}"),
        (Some(ended), _) if !ended.success() => anyhow!("QEMU failed, with {ended}"),
        _ if console.contains("Kernel panic") => anyhow!("the guest's kernel panicked"),
        (_, "") => anyhow!("the guest stopped before its job ended"),
        (_, "0") => return Ok(()),
        (_, status) => bail!("the guest's job exited with {status}"),
    };
    let lines: Vec<_> = console.lines().collect();
    let tail = &lines[lines.len().saturating_sub(CONSOLE_LINES)..];
    eprintln!("The end of the guest's console:\n{}", tail.join("\n"));
    Err(failure)
}

fn qemu(kernel: &Kernel, accelerator: [&str; 4], ports: &[&str]) -> Command {
    let mut qemu = Command::new(format!("qemu-system-{}", kernel.arch.cpu()));
    let (machine, serial) = match kernel.arch {
        Arch::Amd64 => ("pc", "isa-serial"),
        Arch::Arm64 => ("virt,gic-version=3", "pci-serial"),
    };
    qemu.args(["-machine", machine]);
    for (index, port) in ports.iter().enumerate() {
        qemu.args(["-chardev", &format!("{port},id=port{index}")]);
        qemu.args(["-device", &format!("{serial},chardev=port{index}")]);
    }
    qemu.args(accelerator)
        .args(["-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"])
        .args(["-smp", "2", "-m", "3G", "-append", &format!("{COMMAND_LINE} {FOR_SPEED}")])
        .arg("-kernel")
        .arg(kernel.image())
        .stdin(Stdio::null());
    qemu
}

/// Inside another virtual machine, /dev/kvm may open and then never get a kernel booted. So this
/// boots a kernel with no root filesystem, and checks that it gets far enough to complain of that.
fn kvm_works(kernel: &Kernel) -> bool {
    let try_boot = || -> io::Result<bool> {
        File::options().read(true).write(true).open("/dev/kvm")?;
        let console = tempfile::NamedTempFile::new()?;
        let mut child = qemu(kernel, KVM, &["stdio"])
            .stdout(console.reopen()?)
            .stderr(Stdio::null())
            .spawn()?;
        wait_or_kill(&mut child, KVM_TEST_TIMEOUT)?;
        Ok(fs::read_to_string(console)?.contains("Unable to mount root fs"))
    };
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let may_work = kernel.arch == Arch::Arm64
        || cpu.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"));
    may_work && try_boot().unwrap_or(false)
}

/// Returns `None` if the time ran out, and the child was killed.
fn wait_or_kill(child: &mut Child, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let began = Instant::now();
    while began.elapsed() < timeout {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        thread::sleep(Duration::from_millis(50));
    }
    child.kill()?;
    child.wait().map(|_| None)
}
