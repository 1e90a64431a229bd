#pragma once

// All of Fulmen, and LibTorch. The optional targets have headers of their own: fulmen/arrow/table.h,
// fulmen/c/fulmen.h, fulmen/cli/cli.h, fulmen/images/images.h, fulmen/loggers/mlflow_logger.h and
// fulmen/netcdf/netcdf.h. So has MPI: fulmen/distributed/mpi.h.

#include <torch/torch.h>

#include <fulmen/callbacks/accumulation.h>
#include <fulmen/callbacks/chrome_trace.h>
#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/every_n_steps.h>
#include <fulmen/callbacks/finetuning.h>
#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/model_summary.h>
#include <fulmen/callbacks/monitors.h>
#include <fulmen/callbacks/prediction_writer.h>
#include <fulmen/callbacks/progress_bar.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/replay_buffer.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/messages.h>
#include <fulmen/core/seed.h>
#include <fulmen/core/version.h>
#include <fulmen/data/arrays.h>
#include <fulmen/data/combined.h>
#include <fulmen/data/image_transforms.h>
#include <fulmen/data/indexed.h>
#include <fulmen/data/stream.h>
#include <fulmen/data/tokens.h>
#include <fulmen/data/windows.h>
#include <fulmen/exported/exported_module.h>
#include <fulmen/exported/save_exported.h>
#include <fulmen/loggers/csv_logger.h>
#include <fulmen/loggers/svg_logger.h>
#include <fulmen/loggers/tensorboard_logger.h>
#include <fulmen/trainer/recompute.h>
#include <fulmen/trainer/sync_batch_norm.h>
#include <fulmen/trainer/trainer.h>
#include <fulmen/tuner/tuner.h>
