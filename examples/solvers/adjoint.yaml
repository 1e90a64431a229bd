seed: 0
ckpt_path: last
model: {mlp: [32, 32], activation: tanh, standardize: true}
optimizer: {name: Adam, lr: 0.005}
scheduler: {name: OneCycleLR, max_lr: 0.005}
trainer: {accelerator: cpu, enable_progress_bar: false, max_steps: 2000, run_name: adjoint}
callbacks:
  ModelCheckpoint: {every_n_train_steps: 200, save_last: true}
