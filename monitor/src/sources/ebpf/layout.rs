//! Finds the offsets of the kernel's fields that the eBPF probes read. They differ from kernel to kernel,
//! and rustc cannot emit the relocations (CO-RE) with which C programs adapt to that. So the loader looks
//! them up here and passes them to the probes, which lets one compiled object run on every kernel.

use anyhow::{Context, Result};
use presenced_ebpf::Layout;

use super::btf::Types;
use crate::evidence::is_at_least;

/// `btf` is the running kernel's description of its own types.
pub fn find(btf: &[u8]) -> Result<Layout> {
    let types = Types::parse(btf).context("this kernel's BTF has a form that we do not know")?;
    let offset = |structure: &str, member: &str| {
        types
            .offset(structure, member)
            .with_context(|| format!("this kernel's BTF has no {structure}.{member}"))
    };
    // Linux 6.13 replaced `f_count` with `f_ref`, which holds the number of references minus one.
    let (file_refs, file_refs_sole) = match offset("file", "f_ref") {
        Ok(offset) => (offset, 0),
        Err(_) => (offset("file", "f_count")?, 1),
    };
    Ok(Layout {
        task_tgid: offset("task_struct", "tgid")?,
        task_signal: offset("task_struct", "signal")?,
        task_files: offset("task_struct", "files")?,
        task_group_leader: offset("task_struct", "group_leader")?,
        task_thread_node: offset("task_struct", "thread_node")?,
        task_start_boottime: offset("task_struct", "start_boottime")?,
        task_comm: offset("task_struct", "comm")?,
        task_pid: offset("task_struct", "pid")?,
        task_real_parent: offset("task_struct", "real_parent")?,
        task_real_cred: offset("task_struct", "real_cred")?,
        cred_uid: offset("cred", "uid")?,
        signal_maxrss: offset("signal_struct", "maxrss")?,
        signal_live: offset("signal_struct", "live")?,
        signal_thread_head: offset("signal_struct", "thread_head")?,
        signal_group_exit_code: offset("signal_struct", "group_exit_code")?,
        signal_oom_mm: offset("signal_struct", "oom_mm")?,
        siginfo_code: offset("kernel_siginfo", "si_code")?,
        files_count: offset("files_struct", "count")?,
        files_fdt: offset("files_struct", "fdt")?,
        fdtable_max_fds: offset("fdtable", "max_fds")?,
        fdtable_fd: offset("fdtable", "fd")?,
        file_inode: offset("file", "f_inode")?,
        file_refs,
        file_refs_sole,
        inode_ino: offset("inode", "i_ino")?,
        inode_sb: offset("inode", "i_sb")?,
        inode_flctx: offset("inode", "i_flctx")?,
        sb_magic: offset("super_block", "s_magic")?,
        socket_inode: offset("socket_alloc", "vfs_inode")?
            .checked_sub(offset("socket_alloc", "socket")?)
            .context("this kernel keeps a socket's inode ahead of the socket")?,
        has_group_dead: u32::from(is_at_least(6, 16)),
    })
}
