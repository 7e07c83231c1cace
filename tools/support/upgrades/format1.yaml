# The scripts of format 1: each one's hash, and its defaults for the settings that named a run.
# `newer_settings` gives a later setting the value with which a script behaves as it did then.

td3_bc:
  script_sha256: 53406d791dad711ded119a5a9daa154a09ff686148587700a9ae8bf34d35347b
  defaults:
    {env: '', env_package: offline_tasks, normalize: true, normalize_reward: false,
      seed: 0, max_timesteps: 1000000, batch_size: 256, discount: 0.99, tau: 0.005,
      policy_lr: 0.0003, qf_lr: 0.0003, policy_noise: 0.2, noise_clip: 0.5, policy_freq: 2,
      alpha: 2.5, hidden_dim: 256, n_critics: 2, critic_layer_norm: false, bootstrap: false,
      bootstrap_resample_freq: 5000, precision: auto, eval_freq: 5000, n_episodes: 10}

cure_td3_bc:
  newer_settings: {leash: 0.0}
  script_sha256: 6ae14c39fec61045a4b92b98453d2b27cfd1714422b3d64d2c13fccea74baace
  defaults:
    {env: '', env_package: offline_tasks, normalize: true, normalize_reward: false,
      seed: 0, max_timesteps: 1000000, batch_size: 256, discount: 0.99, tau: 0.005,
      policy_lr: 0.0003, qf_lr: 0.0003, policy_noise: 0.2, noise_clip: 0.5, policy_freq: 2,
      alpha: 2.5, hidden_dim: 256, n_critics: 5, critic_layer_norm: false, bootstrap: true,
      bootstrap_resample_freq: 5000, use_cure: true, min_alpha: 0.1, max_alpha: 5.0,
      cure_alpha_lr: 5.0e-05, cure_threshold: true, cure_quantile: 0.9, cure_stability_weight: 0.1,
      cure_warmup_steps: 0, cure_constant_alpha: 0.0, precision: auto, eval_freq: 5000,
      n_episodes: 10}

cql:
  newer_settings: {cql_batch_size: 0}
  script_sha256: 50293e1ea6ee7d5f04b542df884486e295564e3d97a8d8fb13548b1318b18e58
  defaults:
    {env: '', env_package: offline_tasks, normalize: true, normalize_reward: false,
      reward_scale: 1.0, reward_bias: 0.0, seed: 0, max_timesteps: 1000000, batch_size: 256,
      discount: 0.99, soft_target_update_rate: 0.005, target_update_period: 1, policy_lr: 3.0e-05,
      qf_lr: 0.0003, use_automatic_entropy_tuning: true, alpha_multiplier: 1.0, backup_entropy: false,
      cql_alpha: 10.0, cql_n_actions: 10, cql_importance_sample: true, cql_temp: 1.0,
      cql_clip_diff_min: -.inf, cql_clip_diff_max: .inf, cql_lagrange: false, cql_target_action_gap: -1.0,
      cql_max_target_backup: false, hidden_dim: 256, policy_log_std_multiplier: 1.0,
      q_n_hidden_layers: 3, orthogonal_init: true, n_critics: 2, critic_layer_norm: false,
      bootstrap: false, bootstrap_resample_freq: 5000, precision: auto, eval_freq: 5000,
      n_episodes: 10}

cure_cql:
  newer_settings: {cql_batch_size: 0, leash: 0.0}
  script_sha256: dca8975e42659ab7b321a74ebfc6735f42a71506d4ef1d65988c03d3babf3ac5
  defaults:
    {env: '', env_package: offline_tasks, normalize: true, normalize_reward: false,
      reward_scale: 1.0, reward_bias: 0.0, seed: 0, max_timesteps: 1000000, batch_size: 256,
      discount: 0.99, soft_target_update_rate: 0.005, target_update_period: 1, policy_lr: 3.0e-05,
      qf_lr: 0.0003, use_automatic_entropy_tuning: true, alpha_multiplier: 1.0, backup_entropy: false,
      cql_alpha: 10.0, cql_n_actions: 10, cql_importance_sample: true, cql_temp: 1.0,
      cql_clip_diff_min: -.inf, cql_clip_diff_max: .inf, cql_lagrange: false, cql_target_action_gap: -1.0,
      cql_max_target_backup: false, hidden_dim: 256, policy_log_std_multiplier: 1.0,
      q_n_hidden_layers: 3, orthogonal_init: true, n_critics: 5, critic_layer_norm: false,
      bootstrap: true, bootstrap_resample_freq: 5000, use_cure: true, min_alpha: 0.1,
      max_alpha: 20.0, cure_alpha_lr: 5.0e-05, cure_threshold: true, cure_quantile: 0.9,
      cure_stability: anchor, cure_stability_weight: 0.1, cure_target_penalty: 15.0,
      cure_warmup_steps: 0, cure_constant_alpha: 0.0, precision: auto, eval_freq: 5000,
      n_episodes: 10}

mopo:
  newer_settings: {leash: 0.0}
  script_sha256: ee1c8a478d818ded2862e8cc0f9146383473284a3399e2c6987471bda12dc0ab
  defaults:
    {env: '', env_package: offline_tasks, normalize: false, healthy_low: [], healthy_high: [],
      n_models: 7, n_elites: 0, model_seed: -1, model_hidden_dim: 200, model_layer_norm: false,
      model_lr: 0.001, model_batch_size: 256, model_patience: 5, model_max_passes: 100,
      rollout_freq: 1000, rollout_batch_size: 50000, rollout_length: 5, retain_epochs: 5,
      penalty_coef: 1.0, seed: 0, max_timesteps: 3000000, batch_size: 256, real_ratio: 0.05,
      discount: 0.99, tau: 0.005, policy_lr: 0.0001, policy_lr_decay: true, qf_lr: 0.0003,
      temperature_lr: 0.0001, hidden_dim: 256, n_critics: 2, critic_layer_norm: false,
      precision: auto, eval_freq: 5000, n_episodes: 10}

moba:
  newer_settings: {leash: 0.0}
  script_sha256: 90e519fdd442d0163a19cca6545f099656271692572da6be7bb32cef278b3ec9
  defaults:
    {env: '', env_package: offline_tasks, normalize: false, healthy_low: [], healthy_high: [],
      n_models: 50, n_elites: 0, model_seed: -1, model_hidden_dim: 200, model_layer_norm: false,
      model_lr: 0.001, model_batch_size: 256, model_patience: 5, model_max_passes: 100,
      rollout_freq: 1000, rollout_batch_size: 2000, rollout_length: 100, retain_epochs: 5,
      penalty_coef: 1.0, penalty: paper, fix_epsilon: false, fix_omega: false, penalty_context: learned,
      context_noise: 0.5, max_uncertainty: 20.0, gru_dim: 128, context_dim: 16, window_length: 10,
      history_refresh_epochs: 4, seed: 0, max_timesteps: 1000000, batch_size: 256,
      real_ratio: 0.05, discount: 0.99, tau: 0.005, policy_lr: 0.0003, policy_lr_decay: true,
      qf_lr: 0.0003, temperature_lr: 0.0001, hidden_dim: 256, n_critics: 2, critic_layer_norm: false,
      precision: auto, eval_freq: 5000, n_episodes: 10}
