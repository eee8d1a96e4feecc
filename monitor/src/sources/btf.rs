//! Member offsets from BTF. aya keeps its parsed types private, and the crates that expose theirs
//! take ten times as long as the rest of start-up to build a tree of every type in the kernel.

use zerocopy::FromBytes;

const MAGIC: u16 = 0xEB9F;
const STRUCT: u32 = 4;
const UNION: u32 = 5;

pub struct Types<'a> {
    /// Each type's words, at its id minus one: name, info, size, then what its kind adds.
    types: Vec<&'a [[u8; 4]]>,
    strings: &'a [u8],
}

fn word(words: &[[u8; 4]], index: usize) -> Option<u32> {
    words.get(index).copied().map(u32::from_ne_bytes)
}

fn kind(words: &[[u8; 4]]) -> Option<u32> {
    Some(word(words, 1)? >> 24 & 0x1F)
}

impl<'a> Types<'a> {
    pub fn parse(btf: &'a [u8]) -> Option<Self> {
        let ([magic, _], rest) = <[u16; 2]>::read_from_prefix(btf).ok()?;
        let [header, type_start, type_length, string_start, string_length] =
            <[u32; 5]>::read_from_prefix(rest)
                .ok()
                .filter(|_| magic == MAGIC)?
                .0
                .map(|n| n as usize);
        let mut words = btf.get(header + type_start..)?.get(..type_length)?.as_chunks().0;
        let mut types = Vec::new();
        while !words.is_empty() {
            let count = (word(words, 1)? & 0xFFFF) as usize;
            let extra = match kind(words)? {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 1,
                3 => 3,
                6 | 13 => 2 * count,
                STRUCT | UNION | 15 | 19 => 3 * count,
                _ => return None,
            };
            types.push(words.split_off(..3 + extra)?);
        }
        Some(Self { types, strings: btf.get(header + string_start..)?.get(..string_length)? })
    }

    /// In bytes.
    pub fn offset(&self, structure: &str, member: &str) -> Option<u32> {
        let mut structures = self
            .types
            .iter()
            .filter(|words| kind(words) == Some(STRUCT) && self.is_named(words, structure));
        structures.find_map(|words| self.bit_offset(words, member)).map(|bits| bits / 8)
    }

    fn is_named(&self, words: &[[u8; 4]], name: &str) -> bool {
        let string = word(words, 0).and_then(|start| self.strings.get(start as usize..));
        string
            .and_then(|string| string.strip_prefix(name.as_bytes()))
            .is_some_and(|end| end.first() == Some(&0))
    }

    /// Looks inside anonymous structures and unions too.
    fn bit_offset(&self, structure: &[[u8; 4]], name: &str) -> Option<u32> {
        structure[3..].chunks(3).find_map(|member| {
            // The top byte is the width of a bit field.
            let offset = word(member, 2)? & 0xFF_FFFF;
            if self.is_named(member, name) {
                return Some(offset);
            }
            let inner = self.types.get((word(member, 1)? as usize).checked_sub(1)?)?;
            let is_anonymous =
                word(member, 0) == Some(0) && matches!(kind(inner), Some(STRUCT | UNION));
            Some(offset + is_anonymous.then(|| self.bit_offset(inner, name))??)
        })
    }
}
