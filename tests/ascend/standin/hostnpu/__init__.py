"""A stand-in for an Ascend NPU, on which the real vllm-ascend runs.

docs/developers/development.md says what it proves.

| Module | Stands in for |
|---|---|
| `device.cpp`, `memory` | the device's memory, pinned memory, and the FRACTAL_NZ format |
| `streams` | streams and events, which run as late as they may |
| `dispatch` | torch's own operators on the device |
| `cann_operators`, `attention` | those of torch_npu that a model calls |
| `compiled_operators` | vllm-ascend's compiled extension |
| `triton_kernels` | triton-ascend |
| `hccl` | collectives |
| `mooncake_link` | Mooncake's `ascend` transport |
| `placeholders` | what vllm-ascend imports and our models never call |
| `engine` | the few steps of an engine that cannot run here |

The package `torch_npu` beside this one gives them their real names. torch imports it by its entry point.
"""
