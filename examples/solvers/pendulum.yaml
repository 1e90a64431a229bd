seed: 0
model: {file: pendulum.pt2, loss: mse}
optimizer: {name: Adam, lr: 0.01}
scheduler: {name: OneCycleLR, max_lr: 0.01}
replay: {capacity: 20000, batch_size: 64}
trainer: {accelerator: cpu, max_steps: 3000}
