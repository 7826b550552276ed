# What each of SGLang's settings does to the KV of a given prompt. Its settings are:
#
#   covered        It can change KV, and a named fact of the namespace, a key or a refusal already follows it.
#                  That includes those for media, which are not pooled, and for hybrids, which are refused.
#   changes_kv     It changes KV. It joins the namespace unless it has the value given here, SGLang's default.
#   other_weights  Unless it has that value, the checkpoint's files do not identify the weights.
#   simulates      It makes KV meaningless. Unless it has that value, the engine shares with no other.
#   adapter        It changes the KV of requests with a LoRA adapter, and joins their keys.
#   harmless       It changes KV by no more than rounding, as another kernel or another batch may.
#
# An argument that is not listed joins the namespace, and fails tests/sglang/test_settings.py.

arguments:
  covered: >-
    attention_backend attn_cp_size attn_dp_size context_length dcp_size decode_attention_backend device
    disable_mamba_decode_tracking disable_multimodal disaggregation_mode dllm_algorithm dllm_algorithm_config
    dllm_fdfo download_dir dsa_decode_backend dsa_paged_mqa_logits_backend dsa_prefill_backend
    dsa_topk_backend dsa_triton_union dsv4_attn_backend dsv4_prefill_backend dtype elastic_ep_backend
    enable_deepseek_v4_fp4_indexer enable_dp_attention enable_dsa_cache_layer_split enable_dsa_fp4_indexer
    enable_dsa_fused_indexer enable_flashindexer enable_fp4_indexer enable_int8_mamba_checkpoint
    enable_kv_cache_sharding enable_linear_replayssm enable_linear_replayssm_spec enable_lora
    enable_mamba_cache_stochastic_rounding enable_mm_global_cache enable_multimodal enable_pd_role_switch
    enable_precise_embedding_interpolation enable_prefix_mm_cache enable_token_space_processor
    hicache_mem_layout hybrid_cache_checkpoints_level image_processor_backend indexer_kv_cache_dtype
    int8_mamba_ckpt_size json_model_override_args kv_cache_dtype linear_attn_backend
    linear_attn_decode_backend linear_attn_prefill_backend linear_attn_verify_backend
    linear_replayssm_cache_len load_format lora_paths mamba_backend mamba_cache_philox_rounds
    mamba_full_memory_ratio mamba_max_states_per_path mamba_radix_cache_strategy mamba_ssm_dtype
    mamba_track_interval max_mamba_cache_size mm_attention_backend mm_enable_dp_encoder mm_feature_transport
    mm_global_cache_backend mm_io_worker_num mm_preprocess_cache_size_mb mm_process_config
    mm_processor_worker_num model_config_parser model_impl model_path page_size pp_size
    prefill_attention_backend qsa_indexer_dtype quantization radix_cache_backend revision
    speculative_algorithm speculative_draft_load_format speculative_draft_model_path
    speculative_draft_model_quantization speculative_draft_model_revision speculative_dsa_topk_backend tp_size
    trust_mm_content_hashes trust_remote_code uses_mamba_radix_cache
    uocr_doc_page_window uocr_doc_split uocr_max_page_tokens
  changes_kv:
    aux_hidden_state_capture: null
    cp_kv_layout: null
    cp_strategy: null
    decoupled_spec_role: "null"
    deepep_dispatcher_output_dtype: "auto"
    disable_hybrid_swa_memory: false
    enable_amd_monokernel: false
    enable_cp_decode_attn_tp: false
    enable_cp_tp_group_sharing: false
    enable_decoder_swa_bounded_replay: null
    enable_encoder_swa_bounded_replay: false
    enable_hi_engram: false
    enable_hisparse: false
    enable_mis: false
    enable_multi_layer_eagle: false
    enable_nvidia_megakernel: false
    enable_page_major_kv_layout: false
    enable_prefill_cp: false
    enable_quant_communications: false
    enable_unified_memory: false
    enable_w4a4_mxfp4_megamoe: false
    engram_config: null
    ep_dispatch_algorithm: null
    flashinfer_a2a_dispatch_type: null
    flashinfer_mxfp4_moe_precision: "default"
    hi_engram_config: null
    hisparse_config: null
    inkling2_loop_num_passes: null
    inkling2_loop_share_cache: false
    is_embedding: false
    kt_max_deferred_experts_per_token: null
    kt_method: "AMXINT4"
    kt_num_gpu_experts: null
    modelopt_quant: null
    moe_ascend_ops_config: null
    prefill_kv_cache_dequant_dtype: "auto"
    prefill_only_disable_kv_cache: false
    quantization_param_path: null
    quantize_and_serve: false
    return_aux_hidden_state_layer_ids: null
    rl_quant_profile: null
    speculative_dflash_draft_kv_ring: false
    speculative_draft_attention_backend: null
    speculative_draft_kv_cache_dtype: null
    speculative_draft_sink_size: null
    speculative_draft_window_size: null
    speculative_enable_w4a4_mxfp4_megamoe: null
    training_free_loop: null
    uno_lora_path: null
  other_weights:
    checkpoint_engine_wait_weights_before_ready: false
    custom_weight_loader: null
    decrypted_config_file: null
    decrypted_draft_config_file: null
    kt_weight_path: null
    modelopt_checkpoint_restore_path: null
    weight_cache_mode: "off"
  simulates:
    debug_tensor_dump_input_file: null
    forward_hooks: null
  adapter:
    experts_shared_outer_loras: null
    lora_strict_loading: false
    lora_target_modules: null
    lora_use_virtual_experts: false
  harmless: >-
    _max_running_requests_explicitly_set _moe_runner_backend_explicitly_set
    _radix_eviction_policy_explicitly_set _speculative_draft_quantization_explicitly_set
    _speculative_moe_runner_backend_explicitly_set _swa_full_tokens_ratio_explicitly_set
    abort_on_priority_when_disabled admin_api_key allow_auto_truncate allow_local_media_files
    allow_private_media_hosts allowed_local_media_paths allowed_media_domains api_key asr_max_buffer_seconds
    asr_max_concurrent_sessions base_gpu_id batch_notify_size bf16_gemm_backend boundary_reduction
    bucket_e2e_request_latency bucket_inter_token_latency bucket_time_to_first_token c128_page_size
    chat_template checkpoint_prepare_on_startup chunked_prefill_size completion_template
    constrained_json_disable_any_whitespace constrained_json_max_whitespace_cnt
    constrained_json_whitespace_pattern cpu_offload_gb crash_dump_folder cuda_graph_backend_decode
    cuda_graph_backend_prefill cuda_graph_bs_decode cuda_graph_bs_prefill cuda_graph_config
    cuda_graph_max_bs_decode cuda_graph_max_bs_prefill cuda_graph_max_seq_len_prefill cuda_graph_persistence
    cuda_graph_persistence_config cuda_graph_prefill_max_context custom_sigquit_handler dcp_comm_backend
    dcp_replicate_q_proj debug_cuda_graph debug_tensor_dump_layers debug_tensor_dump_output_folder
    decode_log_interval decode_state_free_radix_default decoupled_spec_bind_endpoint
    decoupled_spec_connect_endpoints decoupled_spec_rank deepep_config deepep_mode deepep_v2_mode
    default_chat_template_kwargs default_priority_value delete_ckpt_after_loading dense_dwdp_size
    detokenizer_worker_num device_lora_eviction_policy disable_aiter_allreduce_fusion_in_decode
    disable_aiter_allreduce_fusion_in_prefill disable_attn_tp_gather disable_chunked_prefix_cache
    disable_cuda_graph disable_cuda_graph_padding disable_custom_all_reduce disable_decode_cuda_graph
    disable_flashinfer_autotune disable_flashinfer_cutlass_moe_fp4_allgather disable_normalize_embedding
    disable_overlap_schedule disable_prefill_cuda_graph disable_priority_preemption disable_radix_cache
    disable_shared_experts_fusion disable_tokenizer_batch_decode disaggregation_bootstrap_port
    disaggregation_decode_allocation_policy disaggregation_decode_enable_offload_kvcache
    disaggregation_decode_enable_radix_cache disaggregation_decode_extra_slots
    disaggregation_decode_first_token_stream disaggregation_decode_host_receive_threshold
    disaggregation_decode_polling_interval disaggregation_decode_radix_cache_prompt_only
    disaggregation_decode_retraction_backup disaggregation_enable_kv_checksum disaggregation_ib_device
    disaggregation_max_top_logprobs_num disaggregation_transfer_backend dist_init_addr dist_timeout dp_size
    dwdp_size dynamic_batch_tokenizer_batch_size dynamic_batch_tokenizer_batch_timeout elastic_ep_initial_size
    elastic_ep_retiree_lifecycle elastic_ep_reuse_cuda_graph elastic_ep_scale_timeout
    enable_adaptive_dispatch_to_encoder enable_aiter_allreduce_fusion enable_attn_tp_input_scattered
    enable_broadcast_mm_inputs_process enable_cache_report enable_cudagraph_gc enable_custom_logit_processor
    enable_dense_mlp_attn_tp enable_deterministic_inference enable_dp_attention_local_control_broadcast
    enable_dp_lm_head enable_draft_weights_cpu_backup enable_dynamic_batch_tokenizer enable_dynamic_chunking
    enable_elastic_expert_backup enable_eplb enable_flashmla_prefill_token_packing enable_flexkv
    enable_forward_pass_metrics enable_fp32_lm_head enable_fused_moe_sum_all_reduce enable_fused_qk_norm_rope
    enable_hierarchical_cache enable_http2 enable_http_worker_reuseport enable_layernorm_sp
    enable_layerwise_nvtx_marker enable_lean_attention enable_linker_mla_dedup enable_lmcache
    enable_lora_overlap_loading enable_megamoe_for_layernorm_sp enable_memory_saver enable_metrics
    enable_metrics_for_all_schedulers enable_mfu_metrics enable_mixed_chunk enable_mscclpp enable_nccl_nvls
    enable_p2p_check enable_paged_experts enable_prefill_delayer enable_prefill_weight_versions
    enable_priority_scheduling enable_profile_cuda_graph enable_request_time_stats_logging
    enable_response_store enable_return_aux_hidden_states enable_return_hidden_states
    enable_return_indexer_topk enable_return_routed_experts enable_scattered_sconv enable_session_radix_cache
    enable_shared_experts_attn_tp enable_single_batch_overlap enable_ssl_refresh enable_streaming_session
    enable_strict_thinking enable_symm_mem enable_tf32_matmul enable_tokenizer_batch_encode
    enable_torch_compile enable_torch_compile_debug_mode enable_torch_symm_mem enable_tp_lm_head_all_to_all
    enable_trace enable_two_batch_overlap enable_uniboost_gamma_ada enable_unified_cache_external_linker
    enable_waterfill enable_watermark enable_weights_cpu_backup encoder_bootstrap_port encoder_only
    encoder_register_urls encoder_transfer_backend encoder_urls enforce_disable_flashinfer_allreduce_fusion
    enforce_shared_experts_fusion engine_info_bootstrap_port ep_join_mode ep_join_rank_offset
    ep_num_redundant_experts ep_size eplb_algorithm eplb_min_rebalancing_utilization_threshold
    eplb_rebalance_layers_per_chunk eplb_rebalance_num_iterations expert_balancedness_report_mode
    expert_distribution_recorder_buffer_size expert_distribution_recorder_mode export_metrics_to_file
    export_metrics_to_file_dir extra_metric_labels fastapi_root_path file_storage_path
    flashinfer_allreduce_fusion_backend flashinfer_autotune_skip_ops flashinfer_mla_disable_ragged
    flexkv_config_file forward_pass_metrics_ipc_name forward_pass_metrics_worker_id fp4_gemm_runner_backend
    fp8_gemm_runner_backend fuseep_mode gated_launch_port gc_freeze_on_idle_secs gc_threshold
    gc_warning_threshold_secs generation_tokens_buckets gpu_id_step grammar_backend grpc_mode grpc_port
    grpc_response_timeout_secs grpc_worker_threads hf_chat_template_name hicache_host_memory_fraction
    hicache_host_memory_mode hicache_io_backend hicache_ratio hicache_size hicache_storage_backend
    hicache_storage_backend_extra_config hicache_storage_head_partition hicache_storage_key_scheme
    hicache_storage_layer_partition hicache_storage_prefetch_policy
    hicache_storage_prefetch_retry_max_attempts hicache_storage_prefetch_retry_poll_interval
    hicache_write_policy host http2_initial_connection_window_size http2_max_concurrent_streams
    incremental_streaming_output init_expert_location inkling2_tool_call_author_name_mode kt_cpuinfer
    kt_threadpool_count kv_canary kv_canary_real_data kv_canary_sweep_interval kv_events_config
    language_model_only language_only layernorm_sp_min_tokens limit_mm_data_per_request lm_head_vp_size
    lmcache_config_file load_balance_method load_publish_endpoint load_snapshot_publish_interval log_level
    log_level_http log_requests log_requests_format log_requests_level log_requests_target
    log_schedule_decisions lora_backend lora_drain_wait_threshold max_device_loras max_ep_size max_host_loras
    max_lora_chunk_size max_lora_rank max_prefill_tokens max_queued_requests max_running_requests
    max_running_requests_cap max_total_tokens media_url_max_file_size_mb media_url_timeout mem_fraction_static
    min_free_slots_delay mlx_enable_sampling model_checksum model_loader_extra_config modelexpress_config
    modelopt_checkpoint_save_path modelopt_export_path moe_a2a_backend moe_dense_tp_size moe_dp_size
    moe_runner_backend mooncake_ib_device msprobe_dump_config nccl_port nnodes node_rank
    num_continuous_decode_steps num_reserved_decode_tokens numa_node offload_group_size offload_mode
    offload_num_in_group offload_prefetch_step optimistic_prefill_attempts otlp_service_name
    otlp_traces_endpoint paged_experts_enable_disk paged_experts_host_memory_gb paged_experts_num_resident
    ple_offload_backend ple_offload_dir ple_offload_embedding port pp_async_batch_depth
    pp_max_micro_batch_size pre_warm_nccl preferred_sampling_params prefill_decode_interval
    prefill_decode_interval_min_bs prefill_delayer_fill_ratio prefill_delayer_forward_passes_buckets
    prefill_delayer_kv_high_watermark prefill_delayer_max_delay_ms prefill_delayer_max_delay_passes
    prefill_delayer_mode prefill_delayer_queue_min_ratio prefill_delayer_stall_ticks
    prefill_delayer_token_usage_low_watermark prefill_delayer_ttft_ticks prefill_delayer_wait_seconds_buckets
    prefill_max_requests priority_scheduling_preemption_threshold prompt_tokens_buckets radix_eviction_policy
    radix_eviction_policy_config random_seed reasoning_parser remote_instance_weight_loader_backend
    remote_instance_weight_loader_seed_instance_ip remote_instance_weight_loader_seed_instance_service_port
    remote_instance_weight_loader_send_weights_group_ports
    remote_instance_weight_loader_start_seed_via_transfer_engine retraction_policy return_hidden_states_mode
    return_input_ids return_output_ids rl_on_policy_target sampling_backend sampling_defaults
    sampling_mask_max_tokens schedule_conservativeness schedule_low_priority_values_first schedule_policy
    scheduler_recv_interval served_model_name shared_experts_dwdp_size shared_experts_tp_size
    shortest_prefill_aging_factor sidecar sidecar_args skip_server_warmup skip_tokenizer_init sleep_on_idle
    soft_watchdog_timeout spec_trace_dir speculative_accept_threshold_acc speculative_accept_threshold_single
    speculative_adaptive speculative_adaptive_config speculative_attention_mode speculative_boundary_reduction
    speculative_dflash_block_size speculative_dfly_block_size speculative_domino_candidate_pool_size
    speculative_dspark_align_verify_tokens_to_graph_tier speculative_dspark_block_size
    speculative_dspark_confidence_sts_path speculative_dspark_lm_head_dtype speculative_dspark_sps_table_path
    speculative_eagle_topk speculative_moe_a2a_backend speculative_moe_runner_backend
    speculative_ngram_capacity speculative_ngram_external_corpus_max_tokens
    speculative_ngram_external_corpus_path speculative_ngram_external_sam_budget speculative_ngram_match_type
    speculative_ngram_max_bfs_breadth speculative_ngram_max_trie_depth speculative_ngram_min_bfs_breadth
    speculative_num_draft_tokens speculative_num_steps speculative_token_map
    speculative_use_block_verification speculative_use_rejection_sampling ssl_ca_certs ssl_certfile
    ssl_keyfile ssl_keyfile_password startup_weight_load_mode stat_loggers stream_interval
    stream_response_default_include_usage strip_thinking_cache swa_full_tokens_ratio swa_prefix_tails
    tbo_token_distribution_threshold tokenizer_backend tokenizer_metrics_allowed_custom_labels
    tokenizer_metrics_custom_labels_header tokenizer_mode tokenizer_path tokenizer_worker_num tool_call_parser
    tool_server torch_compile_max_bs trace_modules triton_attention_num_kv_splits
    triton_attention_split_tile_size trust_request_chat_template uniboost_gamma
    unified_cache_external_linker_backend unified_cache_external_linker_config use_ray
    uvicorn_access_log_exclude_prefixes warmups watchdog_timeout watermark_algorithm watermark_config
    watermark_context_history_size watermark_context_window watermark_default_enabled watermark_enforce_all
    watermark_key watermark_key_b watermark_keys watermark_max_probability watermark_mixing_probability
    watermark_ngram_len watermark_num_candidates watermark_skip_first_ngram_calls weight_cache_socket
    weight_cache_timeout weight_cache_transport weight_loader_disable_mmap weight_loader_drop_cache_after_load
    weight_loader_prefetch_checkpoints weight_loader_prefetch_num_threads weight_version

# Most of SGLang's thousand variables choose a kernel, and some of those round more coarsely or pack pages. So a
# variable that is set counts as `changes_kv` unless a pattern here matches it. The first that does decides.
environment:
  simulates: >-
    SGLANG_SIMULATE_* SGLANG_DSPARK_SIMULATE_* SGLANG_KV_CANARY_PERTURB_* SGLANG_DEBUG_HISPARSE_SKIP_IO
    SGLANG_DEBUG_REVERT_PR
  other_weights: >-
    SGLANG_EXPERT_PACK_PATH SGLANG_QWEN4_PLE_FILE_DIR SGLANG_USE_MODELSCOPE
  covered: >-
    SGLANG_USE_HND_KVCACHE SGLANG_EXTERNAL_MODEL_PACKAGE SGLANG_EXTERNAL_MM_* SGLANG_DISABLED_MODEL_ARCHS
    SGLANG_MM_* SGLANG_VLM_* SGLANG_VIT_* SGLANG_IMAGE_MAX_PIXELS SGLANG_RESIZE_RESAMPLE SGLANG_ENCODER_*
    SGLANG_MAMBA_*
  harmless: >-
    DISABLE_OPENAPI_DOC EXA_API_KEY HF_HUB_DISABLE_XET MOONCAKE_* SGLANG_*_NEW_TOKEN_RATIO*
    SGLANG_ADMIN_API_KEY SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN SGLANG_AUTO_NUMA_BIND
    SGLANG_BACKUP_PORT_BASE SGLANG_BLOCK_NONZERO_RANK_CHILDREN SGLANG_CACHE_*
    SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD
    SGLANG_EAGER_INPUT_NO_COPY SGLANG_FLASHINFER_USE_PAGED SGLANG_SPEC_TP_SYNC SGLANG_SYMM_MEM_PREALLOC_GB_SIZE
    SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION SGLANG_CRASH_ON_* SGLANG_CUDA_COREDUMP* SGLANG_CUSTOM_ALL_REDUCE_*
    SGLANG_DEEPEP_NUM_MAX_* SGLANG_DEFAULT_THINKING SGLANG_DETOKENIZER_* SGLANG_DG_CACHE_DIR
    SGLANG_DISAGGREGATION_* SGLANG_DISAGG_* SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE
    SGLANG_EMPTY_CACHE_INTERVAL SGLANG_ENABLE_DETERMINISTIC_INFERENCE SGLANG_ENABLE_HEALTH_*
    SGLANG_ENABLE_JIT_DEEPGEMM SGLANG_ENABLE_METRICS_* SGLANG_ENABLE_NVTX_* SGLANG_ENABLE_OVERLAP_PLAN_STREAM
    SGLANG_ENABLE_REQUEST_* SGLANG_ENABLE_STRICT_MEM_CHECK_* SGLANG_ENABLE_TORCH_COMPILE
    SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK SGLANG_EXA_* SGLANG_EXPERT_DISTRIBUTION_*
    SGLANG_FLASHINFER_AUTOTUNE_* SGLANG_FLASHINFER_WORKSPACE_SIZE SGLANG_FORCE_SHUTDOWN
    SGLANG_FORCE_STREAM_INTERVAL SGLANG_GRAMMAR_* SGLANG_GRPC_PORT SGLANG_HF_CACHE_READ_ONLY SGLANG_HICACHE_*
    SGLANG_HUGEPAGE_* SGLANG_IS_FIRST_RANK_ON_NODE SGLANG_IS_IN_CI* SGLANG_JIT_* SGLANG_KILLPG_*
    SGLANG_LOGPROB_* SGLANG_LOG_* SGLANG_MAX_NEW_TOKENS_LIMIT SGLANG_MAX_THINK_TOKENS SGLANG_MEMORY_SAVER_*
    SGLANG_MOONCAKE_CUSTOM_MEM_POOL SGLANG_NEW_TOKEN_RATIO_* SGLANG_NUMA_*
    SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2 SGLANG_OTLP_* SGLANG_PORT
    SGLANG_PROFILE_* SGLANG_PYSPY_* SGLANG_RAY_* SGLANG_RECORD_STEP_TIME SGLANG_REQUEST_* SGLANG_REQ_*_TIMEOUT
    SGLANG_ROLE_NAMESPACES* SGLANG_RUST_* SGLANG_SCHEDULER_* SGLANG_SET_CPU_AFFINITY SGLANG_SKIP_P2P_CHECK
    SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK SGLANG_SORT_WEIGHT_FILES SGLANG_TCP_STORE_PORT
    SGLANG_TEST_HICACHE_BACKEND_* SGLANG_TIMEOUT_KEEP_ALIVE SGLANG_TOOL_* SGLANG_TORCH_PROFILER_DIR
    SGLANG_TRACE_* SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND SGLANG_USE_MESSAGE_QUEUE_BROADCASTER
    SGLANG_USE_PICKLE_IPC SGLANG_UVICORN_* SGLANG_WARMUP_* SGLANG_ZMQ_*
