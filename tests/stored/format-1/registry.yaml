version: 1
models:
- name: @STORED@/base
  dimensions: {model_type: llama, layers: 1, hidden_size: 16, vocab_size: 320, total_parameters: 12848}
  runtimes:
  - devices: [CPU]
    methods: [lora]
    up_to: {max_context_length: 47, batch_size: 8, lora_rank: 4, device_count: 1}
    evidence: measured
    hardware: CPU (x86_64)
    date: '2027-01-02'
    versions: {torch: 2.13.0+cpu, transformers: 5.27.1}
    measurement:
      machine: {name: local, machine_type: local, accelerator_type: '', chip: AMD EPYC, usable_bytes_per_device: 25273536512,
        tflops_per_device: 0.5745633717754419, memory_gb_per_second: 43.527528164806206, link_gb_per_second: 1.0, host_vcpus: 2,
        host_ram_bytes: 25273536512}
      layout: {engine: torch, dtype: float32, device_count: 1, sharding: replicate, micro_batch_tokens: 80, recomputed_layers: 0}
      workload: {sequences: 2.0, tokens: 93.0, computed_tokens: 66.0, label_tokens: 10.0, shared_prefix: 25.0, span: 27.136363636363637,
        step_longest: 47.0, longest: 47, most_tokens: 66, most_padded_tokens: 92, most_labels: 10, highest_token: 223, passes: 80}
      lora_rank: 4
      tokens_per_second: 19380.526781168603
      overhead_seconds: 4.127429485321045
      required_bytes: 439177216
- name: @STORED@/base
  dimensions: {model_type: llama, layers: 1, hidden_size: 16, vocab_size: 320, total_parameters: 12848}
  runtimes:
  - devices: [CPU]
    methods: [full]
    up_to: {max_context_length: 47, batch_size: 8, lora_rank: 4, device_count: 1}
    evidence: measured
    hardware: CPU (x86_64)
    date: '2027-01-02'
    versions: {torch: 2.13.0+cpu, transformers: 5.27.1}
    measurement:
      machine: {name: local, machine_type: local, accelerator_type: '', chip: AMD EPYC, usable_bytes_per_device: 25273536512,
        tflops_per_device: 0.5745633717754419, memory_gb_per_second: 43.527528164806206, link_gb_per_second: 1.0, host_vcpus: 2,
        host_ram_bytes: 25273536512}
      layout: {engine: torch, dtype: float32, device_count: 1, sharding: replicate, micro_batch_tokens: 80, recomputed_layers: 0}
      workload: {sequences: 2.0, tokens: 93.0, computed_tokens: 66.0, label_tokens: 10.0, shared_prefix: 25.0, span: 27.136363636363637,
        step_longest: 47.0, longest: 47, most_tokens: 66, most_padded_tokens: 92, most_labels: 10, highest_token: 223, passes: 80}
      lora_rank: 4
      tokens_per_second: 26161.352547006358
      overhead_seconds: 3.971771001815796
      required_bytes: 432623616
