"""The entry point inside the sandbox. It is passed as source text, and cannot import tiltyard.

The program runs in this process and can forge any output line after the first. That is harmless:
a line is only an answer, and the expected answers never enter the sandbox.
"""

import marshal
import os
import resource
import sys


def main() -> None:
    code, function_name, inputs, memory_bytes = marshal.load(sys.stdin.buffer)
    os.close(0)
    os.environ.clear()
    answer_pipe = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for resource_id, limit in (
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_NOFILE, 32),
        (resource.RLIMIT_FSIZE, 0),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(resource_id, (limit, limit))
    calls = [eval(f"[{arguments}]", {}) for arguments in inputs]
    answer_pipe.write("ready\n")

    try:
        # dataclasses and typing look a program's module up by its name.
        sys.modules["program"] = program = type(sys)("program")
        exec(code, vars(program))
        function = getattr(program, function_name)
    except BaseException as error:
        answer_pipe.write(f"!{type(error).__name__}\n")
        return
    for arguments in calls:
        try:
            line = f"={function(*arguments)!a}"
        except BaseException as error:
            line = f"!{type(error).__name__}"
        answer_pipe.write(line.replace("\n", " ") + "\n")


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)
