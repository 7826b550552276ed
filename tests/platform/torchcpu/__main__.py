"""Prints the platform's environment for a shell: `eval "$(python -m torchcpu)"`."""

from torchcpu import ENVIRONMENT, has_accelerator

if not has_accelerator():
    for name, value in ENVIRONMENT.items():
        print(f"export {name}={value}")
