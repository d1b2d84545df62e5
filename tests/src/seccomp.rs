//! Makes a program's system calls fail, as on a kernel that lacks something.

use std::{io, os::unix::process::CommandExt, process::Command};

/// Where `seccomp_data` has the low half of the first argument, on a little-endian machine.
const ARGUMENTS_AT: u32 = 16;

/// Makes `call` fail with `errno` whenever the arguments at these positions have these values.
pub fn fail_call(command: &mut Command, call: libc::c_long, arguments: &[(u32, i32)], errno: i32) {
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let require = |offset, value| {
        [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, offset),
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, value),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ]
    };
    let mut filter = Vec::from(require(0, call as u32));
    for &(position, value) in arguments {
        filter.extend(require(ARGUMENTS_AT + 8 * position, value as u32));
    }
    filter.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32));
    let install = move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: `program` points to `len` instructions, which outlive the call.
        let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // SAFETY: between fork and exec it makes one system call, and allocates nothing.
    unsafe { command.pre_exec(install) };
}
