"""The sandbox's isolation: the files that bubblewrap mounts, and the allowed system calls."""

import ctypes
import errno
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from resource import RLIMIT_AS, RLIMIT_CORE, RLIMIT_FSIZE, RLIMIT_NOFILE, RLIMIT_STACK
from typing import BinaryIO

from tiltyard.envs.failures import UnscoredError

INSTALL_HINT = (
    "Model-written code runs only in the sandbox, which needs Linux, bubblewrap and libseccomp on "
    "every node: `apt install bubblewrap libseccomp2`. `bwrap --unshare-all --ro-bind / / true` "
    "must then succeed. In a container, that needs a profile that allows user namespaces."
)

# None of these starts a process or a thread, so the limits of one process bound the program, even
# for root, which is exempt from RLIMIT_NPROC. None blocks, so a limit on CPU time is sufficient.
ALLOWED_SYSCALLS = (
    *("execve", "arch_prctl", "set_tid_address", "set_robust_list", "rseq"),
    *("brk", "mmap", "mprotect", "mremap", "munmap", "madvise"),
    *("open", "openat", "close", "read", "pread64", "write", "writev", "lseek", "dup", "dup2"),
    *("dup3", "access", "faccessat", "stat", "lstat", "fstat", "newfstatat", "statx", "getcwd"),
    *("getdents64", "readlink", "readlinkat", "rt_sigaction", "rt_sigprocmask", "rt_sigreturn"),
    *("getpid", "gettid", "getuid", "geteuid", "getgid", "getegid", "getrandom", "getrusage"),
    *("getrlimit", "clock_gettime", "clock_getres", "gettimeofday"),
)
# Calls that are allowed only with one of these values as the argument at this index.
ALLOWED_ARGUMENT_VALUES = {
    ("futex", 1): (129,),  # FUTEX_WAKE_PRIVATE
    ("fcntl", 1): (1, 2, 3, 1030),  # F_GETFD, F_SETFD, F_GETFL, F_DUPFD_CLOEXEC
    ("ioctl", 1): (0x5450, 0x5451),  # FIONCLEX, FIOCLEX
    # Exiting with 137, or lowering its CPU limit, would let a program fake an external kill.
    ("exit_group", 0): (0, 1),
    ("prlimit64", 1): (RLIMIT_AS, RLIMIT_CORE, RLIMIT_FSIZE, RLIMIT_NOFILE, RLIMIT_STACK),
}
# The modules whose shared libraries are mounted. Others, such as ssl and sqlite3, do not import.
LINKED_MODULES = ("math", "binascii", "zlib", "_decimal")
SCMP_ACT_ALLOW, SCMP_ACT_ENOSYS, SCMP_CMP_EQ = 0x7FFF0000, 0x00050000 | errno.ENOSYS, 4
MFD_CLOEXEC = 1


class SandboxError(UnscoredError):
    """The sandbox itself failed. The program is not at fault, so it must not be scored."""


class _ArgumentComparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("unused", ctypes.c_uint64),
    )


@cache
def build_command() -> tuple[str, ...]:
    """Return the bwrap command that runs the harness with only Python and its libraries mounted."""
    if not (bwrap := shutil.which("bwrap")):
        raise SandboxError(f"There is no `bwrap` on the PATH. {INSTALL_HINT}")
    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    modules = (path for name in LINKED_MODULES for path in stdlib.glob(f"lib-dynload/{name}.*.so"))
    libraries = _find_shared_libraries([python, *modules])
    arguments = [bwrap, "--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534"]
    arguments += ["--cap-drop", "ALL", "--die-with-parent", "--as-pid-1"]
    arguments += ["--hostname", "sandbox", "--chdir", "/"]
    for path in (str(python), str(stdlib), *libraries):
        arguments += ["--ro-bind", path, path]
    # Installed packages may include this one, with its solutions.
    for path in map(str, stdlib.glob("*-packages")):
        arguments += ["--tmpfs", path, "--remount-ro", path]
    environment = {
        "PYTHONHASHSEED": "0",
        "PYTHONHOME": sys.base_prefix,
        # The dynamic loader has access to neither its cache nor /proc.
        "LD_LIBRARY_PATH": ":".join(sorted({str(Path(path).parent) for path in libraries})),
        "LD_ORIGIN_PATH": str(python.parent),
    }
    for name, value in environment.items():
        arguments += ["--setenv", name, value]
    harness_source = Path(__file__).with_name("harness.py").read_text("utf-8")
    return (*arguments, "--remount-ro", "/", str(python), "-SPB", "-Xutf8", "-c", harness_source)


def _find_shared_libraries(binaries: list[Path]) -> list[str]:
    ldd_output = subprocess.run(["ldd", *binaries], capture_output=True, text=True, env={}).stdout
    return sorted({*map(os.path.normpath, re.findall(r"(?:\t|=> )(/[^>\n]*) \(0x", ldd_output))})


def create_memory_file(name: str) -> BinaryIO:
    """Open an anonymous file in memory, for reading and writing, that is closed on exec.

    This calls libc because Python builds that target an old glibc, such as conda-forge's, omit
    `os.memfd_create`.
    """
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), MFD_CLOEXEC)
    if descriptor < 0:
        raise SandboxError(f"memfd_create({name!r}) failed: {os.strerror(ctypes.get_errno())}.")
    return os.fdopen(descriptor, "w+b")


@cache
def compile_syscall_filter() -> bytes:
    """Return the seccomp BPF program. System calls that it does not allow fail with ENOSYS."""
    try:
        seccomp = ctypes.CDLL("libseccomp.so.2")
    except OSError as error:
        raise SandboxError(f"{error}. {INSTALL_HINT}") from None
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(SCMP_ACT_ENOSYS))

    def allow_syscall(name: str, *comparisons: _ArgumentComparison) -> None:
        # A system call that this architecture lacks has a negative number.
        if (syscall_number := seccomp.seccomp_syscall_resolve_name(name.encode())) >= 0:
            comparison_array = (_ArgumentComparison * len(comparisons))(*comparisons)
            seccomp.seccomp_rule_add_array(
                context, SCMP_ACT_ALLOW, syscall_number, len(comparisons), comparison_array
            )

    for name in ALLOWED_SYSCALLS:
        allow_syscall(name)
    for (name, index), values in ALLOWED_ARGUMENT_VALUES.items():
        for value in values:
            allow_syscall(name, _ArgumentComparison(index, SCMP_CMP_EQ, value, 0))
    with create_memory_file("filter") as file:
        error_code = seccomp.seccomp_export_bpf(context, file.fileno())
        seccomp.seccomp_release(context)
        if error_code:
            raise SandboxError(
                f"libseccomp cannot export the filter: {os.strerror(-error_code)}. {INSTALL_HINT}"
            )
        file.seek(0)
        return file.read()
