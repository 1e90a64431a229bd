seed: 0
ckpt_path: last
model: {file: heat.pt2, loss: mse}
optimizer: {name: Adam, lr: 0.01}
scheduler: {name: OneCycleLR, max_lr: 0.01}
replay: {capacity: 20000, batch_size: 128}
trainer: {accelerator: cpu, enable_progress_bar: false, max_steps: 3000, run_name: heat}
callbacks:
  ModelCheckpoint: {every_n_train_steps: 250, save_last: true}
