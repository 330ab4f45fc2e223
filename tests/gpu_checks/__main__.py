"""usage: python -m gpu_checks DEVICE CHECK [ARGUMENT ...]"""

import sys

import torch

from gpu_checks import attention, engine, learner, loop, memory
from tiltyard.models.device import describe_device, resolve_dtype

CHECKS = {
    "attention": attention.check_attention,
    "compiled_layer": learner.check_compiled_layer,
    "engine": engine.check_engine,
    "gradient": learner.check_gradient,
    "memory": memory.check_memory,
    "nf4": learner.check_nf4,
    "out_of_memory": memory.check_out_of_memory,
    "process_loop": loop.check_process_loop,
    "ray_loop": loop.check_ray_loop,
    "sharding": learner.check_sharding,
}


def main(device_name, check_name, *arguments):
    device = torch.device(device_name)
    dtype = resolve_dtype("auto" if device.type == "cuda" else "float32", device)
    print("{device}, {dtype},".format(**describe_device(device, dtype)), "torch", torch.__version__)
    has_failed = False
    for name, value, max_value in CHECKS[check_name](device, dtype, *arguments):
        verdict = "ok" if value <= max_value else "FAIL"
        has_failed |= verdict != "ok"
        print(f"{verdict:4} {name}: {value:.3g} (at most {max_value:.3g})")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
