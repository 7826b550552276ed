# What kvpool 0.1.0 writes for the cases of test_golden_keys.py. These values must never change.
dense:
  id: 5a0f64dffb6dbe2e5f27a379
  facts:
    tag: ''
    vllm: '0.35'
    model_config: ba3f37b6853dd180d853f47820d41746
    dtype: float32
    quantization: none
    weights: dcac03c2393f46c3ba3c4cedf32be689
    kv_cache_dtype: float32
    block_size: '16'
    chunk_tokens: '64'
    windows: full
    hash_algorithm: sha256
    PYTHONHASHSEED: unset
    byte_format: canonical gqa float32 32+32
    pipeline_stages: '1'
    sections: 9f53fb1910804820f88ed179db09baee
  keys:
  - 5a0f64dffb6dbe2e5f27a379390832030b9f62a646557d8885c292a996e49a3c00000000000000000000000000008000
  - 5a0f64dffb6dbe2e5f27a379390832030b9f62a646557d8885c292a996e49a3c00000000000000000000000100008000
  - 5a0f64dffb6dbe2e5f27a379f8407d7df556beb81b1399730eb93be861798fa4390832030b9f62a60000000000008000
  - 5a0f64dffb6dbe2e5f27a379f8407d7df556beb81b1399730eb93be861798fa4390832030b9f62a60000000100008000
dense, tagged and salted:
  id: 84768b232abae50a71e055ed
  facts:
    tag: blue
    vllm: '0.35'
    model_config: ba3f37b6853dd180d853f47820d41746
    dtype: float32
    quantization: none
    weights: dcac03c2393f46c3ba3c4cedf32be689
    kv_cache_dtype: float32
    block_size: '16'
    chunk_tokens: '64'
    windows: full
    hash_algorithm: sha256
    PYTHONHASHSEED: unset
    byte_format: canonical gqa float32 32+32
    pipeline_stages: '1'
    sections: 9f53fb1910804820f88ed179db09baee
  keys:
  - 84768b232abae50a71e055eda5132fbb09eda4cdf39ab278be34f908d1cb91ec00000000000000000000000000008000
  - 84768b232abae50a71e055eda5132fbb09eda4cdf39ab278be34f908d1cb91ec00000000000000000000000100008000
  - 84768b232abae50a71e055edcbcce5bf6cf046905fa1cb30be8010df2155c737a5132fbb09eda4cd0000000000008000
  - 84768b232abae50a71e055edcbcce5bf6cf046905fa1cb30be8010df2155c737a5132fbb09eda4cd0000000100008000
dense, opaque:
  id: ac2ff5366b9327bfb1c1f04a
  facts:
    tag: ''
    vllm: '0.35'
    model_config: ba3f37b6853dd180d853f47820d41746
    dtype: float32
    quantization: none
    weights: dcac03c2393f46c3ba3c4cedf32be689
    kv_cache_dtype: float32
    block_size: '16'
    chunk_tokens: '64'
    windows: full
    hash_algorithm: sha256
    PYTHONHASHSEED: unset
    byte_format: opaque cpu TorchBackend LBNHC 4569096ee4708a0c
    pipeline_stages: '1'
    sections: c6fd18d815e1d93b49a3fe428296f978
  keys:
  - ac2ff5366b9327bfb1c1f04a390832030b9f62a646557d8885c292a996e49a3c00000000000000000000000000010000
  - ac2ff5366b9327bfb1c1f04af8407d7df556beb81b1399730eb93be861798fa4390832030b9f62a60000000000010000
dense, sampled weights:
  id: 2b45aa22131b410ac4159255
  facts:
    tag: ''
    vllm: '0.35'
    model_config: ba3f37b6853dd180d853f47820d41746
    dtype: float32
    quantization: none
    weights: 24ff05cda80304058345b2f3607da942
    kv_cache_dtype: float32
    block_size: '16'
    chunk_tokens: '64'
    windows: full
    hash_algorithm: sha256
    PYTHONHASHSEED: unset
    byte_format: canonical gqa float32 32+32
    pipeline_stages: '1'
    sections: 9f53fb1910804820f88ed179db09baee
  keys:
  - 2b45aa22131b410ac4159255390832030b9f62a646557d8885c292a996e49a3c00000000000000000000000000008000
  - 2b45aa22131b410ac4159255390832030b9f62a646557d8885c292a996e49a3c00000000000000000000000100008000
  - 2b45aa22131b410ac4159255f8407d7df556beb81b1399730eb93be861798fa4390832030b9f62a60000000000008000
  - 2b45aa22131b410ac4159255f8407d7df556beb81b1399730eb93be861798fa4390832030b9f62a60000000100008000
mla:
  id: 7c636f4358e24170fcf0d725
  facts:
    tag: ''
    vllm: '0.35'
    model_config: b5962832445bba61502529266dba17bf
    dtype: float32
    quantization: none
    weights: 15c9471054cf1a13a0f40455eb89293d
    kv_cache_dtype: float32
    block_size: '16'
    chunk_tokens: '64'
    windows: full
    hash_algorithm: sha256
    PYTHONHASHSEED: unset
    byte_format: canonical mla-cpu float32 576+0
    pipeline_stages: '1'
    sections: f3efa58487ef632fbf15d301d4a1f561
  keys:
  - 7c636f4358e24170fcf0d725390832030b9f62a646557d8885c292a996e49a3c00000000000000000000000000048000
  - 7c636f4358e24170fcf0d725f8407d7df556beb81b1399730eb93be861798fa4390832030b9f62a60000000000048000
window:
  id: 0dfa64b2ea89060eb4437eb7
  facts:
    tag: ''
    vllm: '0.35'
    model_config: b463a3450acdbb3c6303d534190e2b06
    dtype: float32
    quantization: none
    weights: 690033e4840c4ee3accd7e0e298b695f
    kv_cache_dtype: float32
    block_size: '16'
    chunk_tokens: '64'
    windows: 63 full
    hash_algorithm: sha256
    PYTHONHASHSEED: unset
    byte_format: canonical gqa float32 32+32
    pipeline_stages: '1'
    sections: 0eba03ca01e574f946826a5a318b3f7f
  keys:
  - 0dfa64b2ea89060eb4437eb7390832030b9f62a646557d8885c292a996e49a3c00000000000000000000000000004000
  - 0dfa64b2ea89060eb4437eb7390832030b9f62a646557d8885c292a996e49a3c00000000000000000000000100004000
  - 0dfa64b2ea89060eb4437eb7390832030b9f62a646557d8885c292a996e49a3c00000000000000000001000000004000
  - 0dfa64b2ea89060eb4437eb7390832030b9f62a646557d8885c292a996e49a3c00000000000000000001000100004000
  - 0dfa64b2ea89060eb4437eb7f8407d7df556beb81b1399730eb93be861798fa4390832030b9f62a60000000000004000
  - 0dfa64b2ea89060eb4437eb7f8407d7df556beb81b1399730eb93be861798fa4390832030b9f62a60000000100004000
  - 0dfa64b2ea89060eb4437eb7f8407d7df556beb81b1399730eb93be861798fa4390832030b9f62a60001000000004000
  - 0dfa64b2ea89060eb4437eb7f8407d7df556beb81b1399730eb93be861798fa4390832030b9f62a60001000100004000
mamba:
  id: 4c4ba4221395f5f3c51a28ac
  facts:
    tag: ''
    vllm: '0.35'
    model_config: 3817407974ae5ae2239fc467fa45672d
    dtype: float32
    quantization: none
    weights: b09319c55587fc872a8711da8c9746a9
    kv_cache_dtype: float32
    block_size: '48'
    chunk_tokens: '48'
    windows: 1 full
    hash_algorithm: sha256
    PYTHONHASHSEED: unset
    byte_format: canonical gqa float32 32+32; opaque cpu Mamba2AttentionBackend LBNHC a20ddafe40b629bc
    pipeline_stages: '1'
    sections: d3ebde2fb572da2f7d404d9f880a0c2d
  keys:
  - 4c4ba4221395f5f3c51a28ac7f2ba450f8ed76f071a0a1d7aa8ae0623c35f85e00000000000000000001000000003000
  - 4c4ba4221395f5f3c51a28ac7f2ba450f8ed76f071a0a1d7aa8ae0623c35f85e00000000000000000001000100003000
  - 4c4ba4221395f5f3c51a28acd0c5b9c49bac960bf53f64b7109667c5a16eb71b7f2ba450f8ed76f00000000000004d80
  - 4c4ba4221395f5f3c51a28acd0c5b9c49bac960bf53f64b7109667c5a16eb71b7f2ba450f8ed76f00001000000003000
  - 4c4ba4221395f5f3c51a28acd0c5b9c49bac960bf53f64b7109667c5a16eb71b7f2ba450f8ed76f00001000100003000
encoder:
  id: 0abedd12fadae38fac3e18df
  facts:
    tag: ''
    vllm: '0.35'
    model_config: 06790f8839ed79ace9897db8b80abf91
    dtype: float32
    quantization: none
    media_processing: 605a456d05800c8e9d21562cd479f227
    weights: 73e1c437189d13ccd180031ea738b8b1
    content: encodings
  keys:
  - 0abedd12fadae38fac3e18df41e78c325bfe05f21f651b647e86c75a2e47e06a00000000000000000000000000000088
  - 0abedd12fadae38fac3e18dffc9e231e70adb0edcc020091ffa3692466606c9f41e78c325bfe05f20000000000002000
python api:
  id: 0da25d615ff0c324aaa1794e
  facts:
    tag: ''
    weights: named my-model
    dtype: float16
    chunk_tokens: '64'
    byte_format: Python API, canonical
    sections: a1f1db7ae142ac33fa333391160bb5b7
  keys:
  - 0da25d615ff0c324aaa1794ee148e8aeffc1dce06a84a0b324a43466a8c78122e2bd90aeb423dba30000000000004000
  - 0da25d615ff0c324aaa1794ee148e8aeffc1dce06a84a0b324a43466a8c78122e2bd90aeb423dba30000000100004000
  - 0da25d615ff0c324aaa1794ee2bd90aeb423dba3592f5ee31dc60f1eb145ec6a00000000000000000000000000004000
  - 0da25d615ff0c324aaa1794ee2bd90aeb423dba3592f5ee31dc60f1eb145ec6a00000000000000000000000100004000
