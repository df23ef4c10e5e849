"""Show the backends, and why one is missing."""

from argparse import ArgumentParser, Namespace

import torch

from gpm_fast._backends.registry import BACKEND_NAMES, find_backend
from gpm_fast._backends.select import Chooser
from gpm_fast._timing import hardware, versions


def add_arguments(parser: ArgumentParser) -> None:
    """This command has no options."""


def run(arguments: Namespace) -> None:
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        count = torch.accelerator.device_count()
        devices += [torch.device(accelerator.type, index) for index in range(count)]
    for device in devices:
        print(f"\n{device}: {hardware(device)}")
        for name in BACKEND_NAMES:
            found = find_backend(name, device)
            state = f"missing: {found}" if isinstance(found, str) else "available"
            print(f"  {name:<10} {state}")
        print(f"  {'default':<10} {Chooser(None, device).summary()}")
