# The programs that read what Fulmen writes, and the trainer that it is measured against.
name: fulmen-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - lightning=2.6.6
  - torchmetrics
  - safetensors
  - numpy
  - pytest
  - pytest-timeout
  - pip
  - pip:
      - jax>=0.8,<1
      - mlflow>=3,<4
      - moto[s3]>=5,<6
      - optuna>=4,<5
      - tensorboard>=2.20,<3
