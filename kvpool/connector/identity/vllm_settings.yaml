# What each of vLLM's settings does to the KV of a given prompt, for every supported release and its vllm-ascend.
# A section is a config class, `environment` (the VLLM_* variables) or `additional_config`. Its settings are:
#
#   covered     It can change KV, and a named fact of the namespace, a key or a refusal already follows it.
#   changes_kv  It changes KV. It joins the namespace unless it has the value given here, vLLM's default.
#   changes_media  The same for the KV of media alone, whose keys it joins.
#   simulates   It makes KV meaningless. Unless it has the value given here, the engine shares with no other.
#   adapter     It changes the KV of requests with a LoRA adapter, and joins their keys.
#   nested      It holds more settings, which have a section of their own.
#   harmless    It changes KV by no more than rounding, as another kernel or another batch may.
#
# A setting that is not listed joins the namespace, and fails tests/connector/test_vllm_settings.py.

VllmConfig:
  covered: diffusion_config num_hash_lookahead_tokens quant_config
  nested: >-
    additional_config attention_config aux_output_config cache_config compilation_config device_config
    ec_events_config ec_manager_config ec_transfer_config engram_config kernel_config kv_events_config
    kv_transfer_config load_config logging_config lora_config mamba_config model_config observability_config
    offload_config parallel_config profiler_config reasoning_config scheduler_config speculative_config
    structured_outputs_config watchdog_config watermark_config weight_transfer_config
  harmless: instance_id optimization_level performance_mode shutdown_timeout

AttentionConfig:
  covered: backend backend_per_kind hisparse_config indexer_kv_dtype use_non_causal
  changes_kv:
    disable_flashinfer_q_quantization: false
    use_prefill_query_quantization: false
  harmless: >-
    flash_attn_max_num_splits_for_cuda_graph flash_attn_version flex_attn_block_m flex_attn_block_n
    flex_attn_kv_block_size flex_attn_q_block_size indexer_decode_cp indexer_logits_dtype
    indexer_sparse_logits indexer_tp_shard_min_rows minimax_m3_indexer_cp minimax_m3_msa_decode_backend
    mla_prefill_backend sparse_mla_force_mqa sparse_mla_prefill_workspace_factor sparse_mla_shard_q
    sparse_mla_shard_q_min_tokens sparse_mla_shard_q_mode tokenspeed_mla_min_split_kv
    tq_max_kv_splits_for_cuda_graph trtllm_ragged_backend use_trtllm_attention

AuxOutputConfig:
  harmless: enable_return_routed_experts max_bytes

BaseDummyOptions:
  harmless: count

CacheConfig:
  covered: >-
    block_size cache_dtype enable_prefix_caching hash_block_size kv_cache_dtype_skip_layers kv_cache_layout
    mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_page_size_padded mamba_ssm_cache_dtype
    prefix_caching_hash_algo prefix_match_unit replayssm_buffer_len skip_page_size_padded sliding_window
    swa_bounded_replay use_kda_recoverssm use_replayssm
  harmless: >-
    _block_size_resolved _extensible_kv_cache_resolved cache_hit_alignment_tokens
    effective_attention_block_size enable_extensible_kv_cache enable_mamba_fine_grained_prefix_cache
    enable_mamba_shared_prefix_checkpoint gpu_memory_utilization is_attention_free kv_cache_max_concurrency
    kv_cache_memory_bytes kv_cache_size_tokens kv_offloading_backend kv_offloading_size
    kv_sharing_fast_prefill num_cpu_blocks num_gpu_blocks num_gpu_blocks_override
    prefix_cache_retention_interval simple_cpu_offload_num_blocks user_specified_block_size
    user_specified_mamba_block_size

CompilationConfig:
  nested: dynamic_shapes_config pass_config
  harmless: >-
    backend cache_dir compilation_time compile_cache_save_format compile_mm_encoder compile_ranges_endpoints
    compile_sizes cudagraph_capture_sizes cudagraph_copy_inputs cudagraph_decoder_replay cudagraph_mm_encoder
    cudagraph_mode cudagraph_num_of_warmups cudagraph_specialize_lora custom_ops debug_dump_path
    decode_cudagraph_capture_request_sizes decoder_replay_cudagraph_capture_sizes
    decoder_replay_trim_threshold disabled_custom_ops enabled_custom_ops encoder_compilation_time
    encoder_cudagraph_max_frames_per_batch encoder_cudagraph_max_token_budget
    encoder_cudagraph_max_vision_items_per_batch encoder_cudagraph_token_budgets fast_moe_cold_start
    inductor_compile_config inductor_passes ir_enable_torch_wrap local_cache_dir max_cudagraph_capture_size
    max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens
    max_prefill_cudagraph_capture_tokens mode prefill_cudagraph_capture_token_sizes splitting_ops
    static_all_moe_layers static_forward_context traced_files use_breakable_cudagraph
    use_inductor_graph_partition

DeviceConfig:
  covered: device device_type

DiffusionConfig:
  covered: canvas_length max_denoising_steps model_options

DynamicShapesConfig:
  harmless: assume_32_bit_indexing evaluate_guards type

ECEventsConfig:
  harmless: >-
    buffer_steps enable_ec_cache_events endpoint hwm max_queue_size publisher replay_endpoint topic

ECTransferConfig:
  harmless: >-
    ec_buffer_device ec_buffer_size ec_connector ec_connector_extra_config ec_connector_module_path ec_ip
    ec_parallel_size ec_port ec_rank ec_role engine_id mm_encoder_output_widths

EPLBConfig:
  harmless: >-
    communicator draft_num_redundant_experts enable_migration_batching log_balancedness
    log_balancedness_interval num_redundant_experts policy step_interval use_async window_size

EncoderCacheManagerConfig:
  harmless: encoder_cache_manager_cls manager_config

EngramConfig:
  harmless: >-
    cpu_offload disk_offload dp_shared_memory embedding_across_dp peer_group_fetch peer_group_rdma_inflight
    peer_group_size peer_group_store peer_group_thp_dir peer_group_transport use_thp

FaultToleranceConfig:
  harmless: engine_recovery_timeout_sec request_failure_policy

HiSparseConfig:
  covered: device_buffer_size eager_host_mirror

IrOpPriorityConfig:
  harmless: >-
    fused_add_rms_norm gelu_and_mul_sparse rms_norm rotary_embedding rotary_embedding_query_only

KVEventsConfig:
  harmless: >-
    buffer_steps enable_kv_cache_events endpoint hwm max_queue_size publisher replay_endpoint topic

KVTransferConfig:
  harmless: >-
    enable_permute_local_kv engine_id kv_buffer_device kv_buffer_size kv_connector kv_connector_extra_config
    kv_connector_module_path kv_ip kv_load_failure_policy kv_parallel_size kv_port kv_rank kv_role

KernelConfig:
  nested: ir_op_priority
  harmless: >-
    b12x_moe_uncompressed_scales enable_cutedsl_warmup enable_flashinfer_autotune
    enable_flashinfer_mm_encoder_autotune enable_jit_warmup enable_rocm_aiter_gemm_warmup
    enable_rocm_segmented_attn_autotune flashinfer_sparse_mla_kernel linear_backend linear_backend_per_quant
    moe_backend monokernel rdna_hybrid_w4a16_prefill_dequant sparse_indexer_topk_backend
    step5_attention_backend

LoRAConfig:
  adapter: >-
    enable_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras enable_tower_connector_lora
    lora_dtype target_modules
  harmless: >-
    default_mm_loras fully_sharded_loras max_cpu_loras max_expert_lora_rank max_lora_cls_labels max_lora_rank
    max_loras specialize_active_lora split_k_reduction

LoadConfig:
  covered: download_dir ignore_patterns load_format model_loader_extra_config
  harmless: >-
    device pt_load_map_location safetensors_load_strategy safetensors_prefetch_block_size
    safetensors_prefetch_num_threads shuffle_safetensors_files use_tqdm_on_load

LoggingConfig:
  harmless: configure_logging formatter log_level pylogging_config_file

MambaConfig:
  harmless: >-
    backend enable_stochastic_rounding prefill_backend ssu_algorithm stochastic_rounding_philox_rounds

ModelConfig:
  covered: >-
    code_revision config_format disable_sliding_window dtype hf_config hf_config_path hf_overrides
    hf_text_config max_model_len model model_class_overrides model_impl model_weights pooler_config
    quantization quantization_config revision runner trust_remote_code
  nested: multimodal_config
  harmless: >-
    allow_deprecated_quantization allowed_local_media_path allowed_media_domains checkpoint_prepare_on_startup
    convert disable_cascade_attn enable_cumem_allocator enable_nccl_comm_suspend enable_prompt_embeds
    enable_return_routed_experts enable_sleep_mode enable_trace_replay enforce_eager generation_config
    hf_token io_processor_plugin is_submodel_config logits_processors logprobs_mode masked_token_ids
    max_logprobs override_generation_config renderer_num_workers return_sampling_mask seed served_model_name
    skip_tokenizer_init sleep_mode_backend sleep_mode_offload_cudagraph sleep_preserve_parameter_names
    spec_target_max_model_len tokenizer tokenizer_mode tokenizer_revision use_fp64_gumbel
    word_embeddings_untied_by_checkpoint

MultiModalConfig:
  covered: >-
    media_io_kwargs mm_encoder_attn_dtype mm_hasher_algorithm mm_processor_cache_gb mm_processor_cache_type
    mm_processor_kwargs video_pruning_method video_pruning_rate
  changes_media:
    mm_encoder_fp8_scale_path: null
  harmless: >-
    allow_missing_mm_embeddings enable_mm_embeds interleave_mm_strings language_model_only limit_per_prompt
    mm_device_do_normalize mm_encoder_attn_backend mm_encoder_fp8_scale_save_margin
    mm_encoder_fp8_scale_save_path mm_encoder_only mm_encoder_tp_mode mm_ipc_gpu_memory_gb
    mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc skip_mm_profiling

ObservabilityConfig:
  harmless: >-
    collect_detailed_traces cudagraph_metrics custom_histogram_buckets enable_layerwise_nvtx_tracing
    enable_logging_iteration_details enable_mfu_metrics enable_mm_processor_stats jit_monitor_mode
    jit_monitor_verbose kv_cache_metrics kv_cache_metrics_sample otlp_traces_endpoint
    per_request_spec_decode_metrics show_hidden_metrics_for_version

OffloadConfig:
  nested: prefetch uva
  harmless: offload_backend

ParallelConfig:
  covered: >-
    cp_kv_cache_interleave_size dcp_kv_cache_interleave_size decode_context_parallel_size
    distributed_executor_backend pipeline_parallel_size prefill_context_parallel_size tensor_parallel_size
  nested: eplb_config fault_tolerance_config
  harmless: >-
    _all2all_backend_auto_one_sided _allow_auto_resolve_cp_interleave_size _api_process_count
    _api_process_rank _coord_store_port _data_parallel_master_port_list _numa_bind_auto all2all_backend
    assigned_physical_gpu_ids cpu_distributed_timeout_seconds data_parallel_backend
    data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb data_parallel_hybrid_lb
    data_parallel_index data_parallel_master_ip data_parallel_master_port data_parallel_rank
    data_parallel_rank_local data_parallel_rpc_port data_parallel_size data_parallel_size_local
    dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_q_replicate
    disable_custom_all_reduce disable_nccl_for_dp_synchronization distributed_timeout_seconds dp_sync_interval
    elastic_ep_max_dp_size enable_batch_sharded_sampling enable_dbo enable_elastic_ep enable_ep_weight_filter
    enable_eplb enable_expert_parallel enable_fault_tolerance enable_hc_sp enable_shm_tensor_arena
    expert_placement_strategy is_moe_model master_addr master_port max_parallel_loading_workers mori_ep_v2
    nnodes node_rank numa_bind numa_bind_cpus numa_bind_nodes placement_group rank ray_runtime_env
    ray_workers_use_nsight sd_worker_cls ubatch_size worker_cls worker_extension_cls world_size

PassConfig:
  harmless: >-
    eliminate_noops enable_qk_norm_rope_fusion enable_sp fi_allreduce_fusion_max_size_mb fuse_act_padding
    fuse_act_quant fuse_allreduce_rms fuse_attn_quant fuse_gemm_comms fuse_mla_dual_rms_norm fuse_norm_quant
    fuse_qk_norm_rope_kvcache fuse_rope_kvcache fuse_rope_kvcache_cat_mla rope_kvcache_fusion_max_token_num
    sp_min_token_num

PoolerConfig:
  covered: pooling_type seq_pooling_type tok_pooling_type
  harmless: >-
    dimensions enable_chunked_processing enable_flash_late_interaction logit_mean logit_sigma max_embed_len
    returned_token_ids step_tag_id task use_activation

PrefetchOffloadConfig:
  harmless: offload_group_size offload_num_in_group offload_params offload_prefetch_step

ProfilerConfig:
  harmless: >-
    active_iterations capture_torch_profiler delay_iterations detailed_trace_annotation ignore_frontend
    max_iterations profiler proton_backend proton_context proton_data proton_graph_attribution proton_hook
    proton_mode proton_output_format proton_profiler_dir torch_profiler_activities torch_profiler_dir
    torch_profiler_dump_cuda_time_total torch_profiler_record_shapes torch_profiler_use_gzip
    torch_profiler_with_flops torch_profiler_with_memory torch_profiler_with_stack wait_iterations
    warmup_iterations

QuantSpec:
  covered: activation fields_set hadamard_size weight

QuantizationConfigArgs:
  covered: ignore linear moe targets

ReasoningConfig:
  harmless: >-
    _enabled _natural_reasoning_end_token_ids _reasoning_end_token_ids _reasoning_start_token_ids
    reasoning_end_str reasoning_parser reasoning_start_str

SchedulerConfig:
  covered: disable_hybrid_kv_cache_manager scheduler_cls
  harmless: >-
    async_scheduling async_scheduling_depth cache_aware_admission_threshold cache_aware_admission_window
    disable_chunked_mm_input enable_chunked_prefill encoder_cache_size is_multimodal_model
    long_prefill_token_threshold long_prefill_token_threshold_adaptive max_async_kv_loads_per_step
    max_num_active_seqs max_num_batched_tokens max_num_encoder_input_tokens max_num_inflight_kv_loads
    max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens max_num_seqs policy
    pp_microbatch_min_tokens prefill_schedule_interval runner_type scheduler_reserve_full_isl stream_interval
    watermark

SpeculativeConfig:
  covered: >-
    attention_backend code_revision custom_method disable_lookahead_block_hashes
    draft_decode_context_parallel_size draft_tensor_parallel_size kv_cache_dtype max_model_len method model
    num_speculative_tokens quantization revision speculator_options subfolder target_model_config
    target_parallel_config
  changes_kv:
    use_heterogeneous_vocab: false
  nested: draft_load_config draft_model_config draft_parallel_config
  harmless: >-
    disable_eagle_block_drop disable_padded_drafter_batch draft_enable_eplb draft_lm_head_quantization
    draft_sample_method dspark_draft_topk enable_adaptive_verification enforce_eager fly_entropy_threshold
    fly_entropy_top_k fly_window_size index_share_for_mtp_iteration moe_backend
    num_speculative_tokens_per_batch_size parallel_drafting prefill_context_kv_only prompt_lookup_max
    prompt_lookup_min rejection_sample_method resolved_draft_num_redundant_experts
    suffix_decoding_corpus_tokens suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
    suffix_decoding_max_tree_depth suffix_decoding_min_token_prob synthetic_acceptance_length
    synthetic_acceptance_rates tensor_parallel_size use_local_argmax_reduction xpress_topc

StructuredOutputsConfig:
  harmless: >-
    backend disable_additional_properties disable_any_whitespace enable_in_reasoning reasoning_parser
    reasoning_parser_plugin

UVAOffloadConfig:
  harmless: cpu_offload_gb cpu_offload_params

WatchdogConfig:
  harmless: check_interval dump_dir timeout

WatermarkConfig:
  harmless: >-
    algorithm allow_target_only_watermarking alpha context_width deduplicate_contexts
    deduplicate_contexts_max_history enforce key key_file prf

WeightTransferConfig:
  harmless: backend

additional_config:
  covered: >-
    enable_kv_nz enable_kvpp enable_mlapo enable_sparse_li_c4 enable_sparse_li_c8 enable_sparse_sfa_c8
    enable_sparse_sfa_turboquant fp8_mode sfa_dcp_force_tmajor_restore sparse_kv_offload_config
  changes_kv:
    combine_quant_mode: 0
    draft_window_size: null
    expert_offload_config: null
    quantized_all_reduce_config: null
  simulates:
    enable_force_eplb: false
  harmless: >-
    ascend_compilation_config ascend_fusion_config ascend_log_path ascend_warmup_config batch_job_sched_config
    c8_enable_reshape_optim decode_backend dump_config dump_config_path dynamic_spec_config dyntra_lb_config
    enable_balance_scheduling enable_cpu_binding enable_dsa_cp enable_flashcomm1 enable_fused_mc2
    enable_mc2_hierarchy_comm enable_pcp_embedding_lmhead_weight_sharding enable_pcp_o_proj_weight_sharding
    enable_prefill_mc2 enable_shared_expert_dp enable_sp_by_pass enable_transpose_kv_cache_by_block
    eplb_config finegrained_tp_config force_eplb_peak_to_mean gdn_internal_prefill_checkpoints
    gdn_prefill_backend kda_decode_backend kda_prefill_backend kda_prefill_checkpoint kda_prefill_conv
    kda_spec_decode_backend kv_pool_range_debug kvpp_config mc2_comm_alg mega_moe_max_tokens
    megamoe_shared_expert_fusion mix_placement mlapo_keep_prefill_weights msmonitor_use_daemon
    multistream_dsv4_dsa_overlap multistream_engram_overlap multistream_overlap_shared_expert
    npu_op_timeout_seconds num_head_replica pa_shape_list pd_head_ratio pd_tp_ratio profiling_chunk_config
    recompute_scheduler_enable refresh rejection_sampler_config rl_config runtime_config
    runtime_config_hot_reload runtime_config_path runtime_dump_dir runtime_report_dir scheduler_config
    shared_engram short_request_first_config torch_npu_profiler_with_stack weight_nz_mode xlite_graph_config

environment:
  covered: >-
    VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE VLLM_KV_CACHE_LAYOUT VLLM_MLA_DISABLE
    VLLM_MODEL_REDIRECT_PATH VLLM_PLUGINS VLLM_PP_LAYER_PARTITION VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT
    VLLM_SSM_CONV_STATE_LAYOUT VLLM_USE_MODELSCOPE
  changes_kv:
    VLLM_B12X_MOE_FP4_FORCE_A16: false
    VLLM_CPU_INT4_W4A8: true
    VLLM_DEEPEPLL_NVFP4_DISPATCH: false
    VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE: false
    VLLM_FP8_MOE_REQUANT: "none"
    VLLM_FP8_MOE_REQUANT_ACT: "a8w4"
    VLLM_HUMMING_INPUT_QUANT_CONFIG: null
    VLLM_HUMMING_ONLINE_QUANT_CONFIG: null
    VLLM_KIMI_K3_AUX_ATTN_RES_STREAM: false
    VLLM_MARLIN_INPUT_DTYPE: null
    VLLM_ROCM_FP8_MFMA_PAGE_ATTN: false
    VLLM_ROCM_MUSE_MOE_ONLINE_QUANT: ""
    VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: "NONE"
    VLLM_ROCM_USE_AITER_FP4BMM: false
    VLLM_ROCM_USE_AITER_FP8BMM: false
    VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4: null
    VLLM_ROCM_USE_AITER_MOE_SITUV2_A8W4: false
    VLLM_USE_DEEP_GEMM_E8M0: true
  changes_media:
    VLLM_VIDEO_LOADER_BACKEND: "opencv"
  simulates:
    VLLM_MOE_ROUTING_SIMULATION_STRATEGY: ""
  harmless: >-
    VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN VLLM_ALLOW_INSECURE_SERIALIZATION
    VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_ALLREDUCE_USE_FLASHINFER
    VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC VLLM_ALLREDUCE_USE_SYMM_MEM VLLM_API_KEY
    VLLM_ASCEND_ENABLE_BATCH_MEMCPY VLLM_ASCEND_KVPOOL_RANGE_DEBUG VLLM_ASCEND_ROPE_UB_SIZE_KB
    VLLM_ASSETS_CACHE VLLM_ASSETS_CACHE_MODEL_CLEAN VLLM_AUDIO_FETCH_TIMEOUT VLLM_BATCH_INVARIANT
    VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER VLLM_BUILD_COMMIT
    VLLM_BUILD_PIPELINE VLLM_BUILD_URL VLLM_CACHE_ROOT VLLM_CHAT_TEMPLATE_FUEL
    VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD
    VLLM_COMPILE_CACHE_SAVE_FORMAT VLLM_COMPILE_ON_ONE_RANK VLLM_COMPUTE_NANS_IN_LOGITS
    VLLM_CONFIDENTIAL_COMPUTE VLLM_CONFIGURE_LOGGING VLLM_CONFIG_ROOT VLLM_CPU_ATTN_SPLIT_KV VLLM_CPU_CI_ENV
    VLLM_CPU_KVCACHE_SPACE VLLM_CPU_NUM_OF_RESERVED_CPU VLLM_CPU_OMP_THREADS_BIND VLLM_CUDART_SO_PATH
    VLLM_CUDA_COMPATIBILITY_PATH VLLM_CUSTOM_SCOPES_FOR_PROFILING VLLM_DBO_COMM_SMS VLLM_DCP_Q_REPLICATE
    VLLM_DEBUG_DUMP_PATH VLLM_DEBUG_LOG_API_SERVER_RESPONSE VLLM_DEBUG_MFU_METRICS VLLM_DEBUG_WORKSPACE
    VLLM_DEEPEP_BUFFER_SIZE_MB VLLM_DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL
    VLLM_DEEPEP_V2_ALLOW_HYBRID_MODE VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION VLLM_DEEPEP_V2_PREFER_OVERLAP
    VLLM_DEEP_GEMM_WARMUP VLLM_DISABLED_KERNELS VLLM_DISABLE_COMPILE_CACHE
    VLLM_DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION VLLM_DISABLE_LOG_LOGO VLLM_DISABLE_PYNCCL
    VLLM_DISABLE_REQUEST_ID_RANDOMIZATION VLLM_DISABLE_SHARED_EXPERTS_STREAM VLLM_DISTRIBUTED_USE_SPLIT_GROUP
    VLLM_DOCKER_BUILD_CONTEXT VLLM_DO_NOT_TRACK VLLM_DP_MASTER_IP VLLM_DP_MASTER_PORT VLLM_DP_RANK
    VLLM_DP_RANK_LOCAL VLLM_DP_SIZE VLLM_EC_SIDE_CHANNEL_HOST VLLM_EC_SIDE_CHANNEL_PORT
    VLLM_ELASTIC_EP_DRAIN_REQUESTS VLLM_ELASTIC_EP_SCALE_UP_LAUNCH VLLM_ENABLE_COHERE_API
    VLLM_ENABLE_CUDAGRAPH_GC VLLM_ENABLE_CUDA_COMPATIBILITY VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE
    VLLM_ENABLE_GEMM_RS VLLM_ENABLE_HPC_OPS VLLM_ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING
    VLLM_ENABLE_INDUCTOR_MAX_AUTOTUNE VLLM_ENABLE_PREGRAD_PASSES VLLM_ENABLE_RESPONSES_API_STORE
    VLLM_ENABLE_STARTUP_PLAN VLLM_ENABLE_V1_MULTIPROCESSING VLLM_ENFORCE_STRICT_TOOL_CALLING
    VLLM_ENGINE_ITERATION_TIMEOUT_S VLLM_ENGINE_READY_TIMEOUT_S VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
    VLLM_FASTSAFETENSORS_QUEUE_SIZE VLLM_FLASHINFER_ALLREDUCE_BACKEND VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR
    VLLM_FLASHINFER_AUTOTUNE_SKIP_OPS VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_FREE_FULL_WEIGHTS
    VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_MEMSET_OVERLAP VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE
    VLLM_FLOAT32_MATMUL_PRECISION VLLM_FORCE_AOT_LOAD VLLM_GC_DEBUG VLLM_GDN_DECODE_KERNEL
    VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS VLLM_GPT_OSS_SYSTEM_TOOL_MCP_LABELS VLLM_GPU_NIC_PCIE_MAPPING
    VLLM_GPU_SYNC_CHECK VLLM_HAS_FLASHINFER_CUBIN VLLM_HOST_IP VLLM_HTTP_MAX_REQUEST_BODY_SIZE
    VLLM_HTTP_TIMEOUT_KEEP_ALIVE VLLM_HUMMING_MOE_GEMM_TYPE VLLM_HUMMING_USE_F16_ACCUM
    VLLM_IMAGE_FETCH_TIMEOUT VLLM_IMAGE_TAG VLLM_KEEP_ALIVE_ON_ENGINE_DEATH VLLM_KIMI_K3_GEMM_AR
    VLLM_KIMI_K3_GEMM_RS VLLM_KIMI_K3_SHARD_SP_SHARED_EXPERT VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES
    VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS VLLM_LOGGING_COLOR VLLM_LOGGING_CONFIG_PATH VLLM_LOGGING_LEVEL
    VLLM_LOGGING_PREFIX VLLM_LOGGING_STREAM VLLM_LOG_BATCHSIZE_INTERVAL VLLM_LOG_MODEL_INSPECTION
    VLLM_LOG_STATS_INTERVAL VLLM_LOOPBACK_IP VLLM_LORA_DISABLE_PDL VLLM_LORA_ENABLE_DUAL_STREAM
    VLLM_LORA_RESOLVER_CACHE_DIR VLLM_LORA_RESOLVER_HF_REPO_LIST VLLM_MAIN_CUDA_VERSION
    VLLM_MARLIN_USE_ATOMIC_ADD VLLM_MAX_AUDIO_CLIP_FILESIZE_MB VLLM_MAX_AUDIO_DECODE_BYTES
    VLLM_MAX_AUDIO_DECODE_DURATION_S VLLM_MAX_AUDIO_PREPROCESS_WORKERS VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
    VLLM_MAX_COMPLETION_PROMPTS VLLM_MAX_EMBED_DECODE_BYTES VLLM_MAX_IMAGE_PIXELS
    VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB VLLM_MAX_MEDIA_PREPROCESSING_BYTES VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES
    VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB VLLM_MAX_NUM_BAD_WORDS VLLM_MAX_N_SEQUENCES VLLM_MAX_STOP_STRINGS
    VLLM_MAX_STOP_TOKEN_IDS VLLM_MAX_TOKENIZE_TOKENS VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE VLLM_MEDIA_CACHE
    VLLM_MEDIA_CACHE_MAX_SIZE_MB VLLM_MEDIA_CACHE_TTL_HOURS VLLM_MEDIA_CONNECTOR VLLM_MEDIA_FETCH_MAX_RETRIES
    VLLM_MEDIA_LOADING_THREAD_COUNT VLLM_MEDIA_URL_ALLOW_REDIRECTS VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
    VLLM_MOE_LOCALIZE_BACKFILL VLLM_MOE_SKIP_PADDING VLLM_MOE_USE_DEEP_GEMM
    VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT VLLM_MOONCAKE_BOOTSTRAP_PORT VLLM_MOONCAKE_CONNECTOR_TIMEOUT
    VLLM_MOONCAKE_DISK_STAGING_USABLE_RATIO VLLM_MOONCAKE_LOAD_RECV_THREADS
    VLLM_MOONCAKE_STORE_SELECTIVE_LEASE VLLM_MOONCAKE_STORE_TIER_LOG
    VLLM_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD VLLM_MORI_EP_V2 VLLM_MQ_MAX_CHUNK_BYTES_MB
    VLLM_MSGPACK_ZERO_COPY_THRESHOLD VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD
    VLLM_MXFP4_EMULATION_DEQUANT_AT_LOAD VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD VLLM_NCCL_INCLUDE_PATH
    VLLM_NCCL_SO_PATH VLLM_NIC_SELECTION_VARS VLLM_NIXL_SIDE_CHANNEL_HOST VLLM_NIXL_SIDE_CHANNEL_PORT
    VLLM_NO_USAGE_STATS VLLM_NVTX_SCOPES_FOR_PROFILING VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME
    VLLM_P2P_HANDSHAKE_TIMEOUT_S VLLM_P2P_IDLE_TIMEOUT_S VLLM_P2P_MAX_PEERS VLLM_P2P_SIDE_CHANNEL_HOST
    VLLM_P2P_SIDE_CHANNEL_PORT VLLM_P2P_TRANSFER_STALL_TIMEOUT_S VLLM_PATTERN_MATCH_DEBUG VLLM_PLE_CPU_OFFLOAD
    VLLM_PORT VLLM_PP_TRANSPORT VLLM_PROCESS_NAME_PREFIX VLLM_RAISE_ON_LOGIT_NANS
    VLLM_RANDOMIZE_DP_DUMMY_INPUTS VLLM_RAY_BUNDLE_INDICES VLLM_RAY_DP_PACK_STRATEGY
    VLLM_RAY_DP_PLACEMENT_NODE_IPS VLLM_RAY_EXTRA_ENV_VARS_TO_COPY VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY
    VLLM_RAY_PER_WORKER_GPUS VLLM_REGEX_COMPILATION_TIMEOUT_S VLLM_RELOAD_MODE VLLM_REPLICATE_EMBED
    VLLM_REQUEST_BODY_LOG_LEVEL VLLM_RESIDUAL_SP_MIN_TOKENS VLLM_RINGBUFFER_WARNING_INTERVAL
    VLLM_ROCM_AITER_FLYDSL_SPARSE_MLA_MIN_TOKENS VLLM_ROCM_AITER_MEGA_MOE_FUSE_SHARED_EXPERTS
    VLLM_ROCM_AITER_MLA_ASM_PADDING VLLM_ROCM_AITER_MLA_DCP_VERIFY VLLM_ROCM_AITER_MOE_DISPATCH_POLICY
    VLLM_ROCM_ENGRAM_HIP_VMM VLLM_ROCM_FP8_PADDING VLLM_ROCM_MOE_PADDING VLLM_ROCM_MONO_DECODE
    VLLM_ROCM_MUSE_MOE_REDUCE_DTYPE VLLM_ROCM_MUSE_SP_MIN_TOKENS VLLM_ROCM_PARALLEL_INDEX_TOPK
    VLLM_ROCM_QUICK_REDUCE_CAST_BF16_TO_FP16 VLLM_ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB
    VLLM_ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB VLLM_ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB
    VLLM_ROCM_SLEEP_MEM_CHUNK_SIZE VLLM_ROCM_USE_AITER VLLM_ROCM_USE_AITER_CUSTOM_AR
    VLLM_ROCM_USE_AITER_FLYDSL_SPARSE_MLA VLLM_ROCM_USE_AITER_FP4_ASM_GEMM
    VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS VLLM_ROCM_USE_AITER_LINEAR VLLM_ROCM_USE_AITER_LINEAR_HIPBMM
    VLLM_ROCM_USE_AITER_MHA VLLM_ROCM_USE_AITER_MLA VLLM_ROCM_USE_AITER_MOE VLLM_ROCM_USE_AITER_MOE_SITUV2
    VLLM_ROCM_USE_AITER_RMSNORM VLLM_ROCM_USE_AITER_TRITON_GEMM VLLM_ROCM_USE_AITER_TRITON_ROPE
    VLLM_ROCM_USE_AITER_TRITON_SPARSE_MLA VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION VLLM_ROCM_USE_SKINNY_GEMM
    VLLM_RPC_BASE_PATH VLLM_RUST_FRONTEND_PATH VLLM_SERVER_DEV_MODE VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD
    VLLM_SKINNY_GEMM_MAX_WEIGHT_BYTES VLLM_SKIP_MODEL_NAME_VALIDATION VLLM_SKIP_P2P_CHECK
    VLLM_SKIP_PRECOMPILED_VERSION_SUFFIX VLLM_SKIP_VERSION_SUFFIX VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB
    VLLM_SPARSE_INDEXER_MAX_LOGITS_MB VLLM_STEP5_SHARD_SP_SHARED_EXPERT VLLM_STRICT_QUANT_SCHEME
    VLLM_SYSTEM_START_DATE VLLM_TARGET_DEVICE VLLM_TEST_FORCE_LOAD_FORMAT VLLM_TOOL_JSON_ERROR_AUTOMATIC_RETRY
    VLLM_TOOL_PARSE_REGEX_TIMEOUT_SECONDS VLLM_TPU_USING_PATHWAYS VLLM_TRACE_FUNCTION
    VLLM_TRITON_FORCE_FIRST_CONFIG VLLM_TRITON_JIT_WARMUP_NUM_THREADS VLLM_TRITON_USE_TD
    VLLM_TUNED_CONFIG_FOLDER VLLM_USAGE_SOURCE VLLM_USAGE_STATS_SERVER VLLM_USE_AOT_COMPILE
    VLLM_USE_BREAKABLE_CUDAGRAPH VLLM_USE_BYTECODE_HOOK VLLM_USE_DEEP_GEMM
    VLLM_USE_DEEP_GEMM_TMA_ALIGNED_SCALES VLLM_USE_DIRECT_DCP_A2A VLLM_USE_DIRECT_DCP_KV_GATHER
    VLLM_USE_DIRECT_DCP_Q_GATHER VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT VLLM_USE_FASTOKENS
    VLLM_USE_FLASHINFER_MOE_INT4 VLLM_USE_FLASHINFER_SAMPLER VLLM_USE_FUSED_MOE_GROUPED_TOPK
    VLLM_USE_FUSED_MQA_TOPK VLLM_USE_HW_AGNOSTIC VLLM_USE_LAYERNAME VLLM_USE_LOCALITY_DOMAINS
    VLLM_USE_MEGA_AOT_ARTIFACT VLLM_USE_NCCL_SYMM_MEM VLLM_USE_OINK_OPS VLLM_USE_PRECOMPILED
    VLLM_USE_PRECOMPILED_RUST VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE VLLM_USE_RAY_COMPILED_DAG_OVERLAP_COMM
    VLLM_USE_RAY_V2_EXECUTOR_BACKEND VLLM_USE_RAY_WRAPPED_PP_COMM VLLM_USE_RUST_BENCH VLLM_USE_RUST_FRONTEND
    VLLM_USE_SIMPLE_KV_OFFLOAD VLLM_USE_SPINLOOP_EXT VLLM_USE_STANDALONE_COMPILE VLLM_USE_TRITON_AWQ
    VLLM_USE_V2_MODEL_RUNNER VLLM_V1_OUTPUT_PROC_CHUNK_SIZE VLLM_V1_USE_OUTLINES_CACHE VLLM_VERSION
    VLLM_VIDEO_FETCH_TIMEOUT VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY VLLM_WEIGHT_OFFLOADING_DISABLE_UVA
    VLLM_WORKER_MULTIPROC_METHOD VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS VLLM_WSL2_ENABLE_PIN_MEMORY
    VLLM_XGRAMMAR_CACHE_MB VLLM_XLA_CACHE_PATH VLLM_XLA_CHECK_RECOMPILATION VLLM_XLA_USE_SPMD
    VLLM_XPU_ENABLE_XPU_GRAPH VLLM_XPU_FORCE_N_CONTIG_WEIGHT VLLM_XPU_INC_WNA16_BACKEND VLLM_XPU_PP_MICROBATCH
    VLLM_XPU_SUPPORT_FP8_QUERY VLLM_XPU_USE_SAMPLER_KERNEL VLLM_ZENTORCH_WEIGHT_PREPACK
