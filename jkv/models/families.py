"""The families whose caches jkv understands, by the `model_type` of their text decoder.

tests/models/test_families.py runs transformers' model of each, and compares what it caches with `cache_specs`.
"""

_CHECKED = """
afmoe apertus apertus1p5_text arcee aria_text axk1 bailing_hybrid bamba beam biogpt bitnet bloom codegen cohere
cohere2 cohere2_moe ctrl cwm deepseek_v2 deepseek_v3 diffllama dots1 ergo ernie4_5 ernie4_5_moe exaone exaone4
exaone_moe falcon falcon_h1 falcon_mamba flex_olmo flint gemma gemma2 gemma3_text gemma3n_text gemma4_text
gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_neox_japanese gpt_oss gptj granite
granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3
hyperclovax internlm3 iquestcoder jais2 jamba kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3 llama
llama4_text longcat_flash mamba mamba2 mellum minicpm3 minicpm5_moe minimax minimax_m2 ministral ministral3 mistral
mixtral nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt param2moe persimmon phi phi3
phi4_multimodal phimoe qwen2 qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe
qwen3_next qwen3_vl_moe_text qwen3_vl_text sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2
vaultgemma xglm youtu zamba zamba2 zaya
"""
CHECKED = frozenset(_CHECKED.split())

# Their code reads a `head_dim` that their config class does not declare.
_READ_UNDECLARED_HEAD_DIM = """
apertus apertus1p5_text bamba cohere cohere2 dots1 ernie4_5_moe exaone4 exaone_moe falcon_h1 flex_olmo glm4_moe
granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared jamba lfm2 lfm2_moe nanochat olmo
olmo2 olmo3 olmo_hybrid phi phi3 phi4_multimodal phimoe qwen2 qwen2_moe qwen3_moe smollm3 starcoder2
"""
READ_UNDECLARED_HEAD_DIM = frozenset(_READ_UNDECLARED_HEAD_DIM.split())
