#pragma once

#include <iostream>

#include <fulmen/arrow/table.h>
#include <fulmen/c/model.h>
#include <fulmen/cli/cli.h>
#include <fulmen/fulmen.h>
#include <fulmen/images/images.h>
#include <fulmen/loggers/mlflow_logger.h>
#include <fulmen/netcdf/netcdf.h>

// What the docs' code takes for granted. None of it is ever run.

struct Classifier : fulmen::Model<> {
  struct Options {
    double lr = 0;
    FULMEN_FIELDS(lr)
  };
  explicit Classifier(const Options& options);

  std::int64_t next_validation = 0;
};

struct FashionMnist : fulmen::DataModule<> {
  using Options = Classifier::Options;
  explicit FashionMnist(const Options& options);
};

struct Simulator {
  torch::data::Example<> next_batch();
};

void refresh_codebook(fulmen::Context& step);

struct Surroundings : fulmen::Model<> {
  Surroundings();

  fulmen::Trainer& trainer;
  fulmen::Context& ctx;
  Classifier& model;
  torch::nn::Module& module;
  torch::nn::Linear head;
  fulmen::Loader<Batch> train, val, test, loader;
  Batch batch;
  Simulator simulator;
  torch::Tensor x, y, scores, critic_loss;
  std::vector<double> history_;
  std::vector<torch::Tensor> replay_;
};
