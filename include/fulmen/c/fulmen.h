/* Fulmen for a solver in C99, or in any language that can call C. Link with fulmen::c. docs/solvers.md
 * shows how to use it. Later releases keep this ABI, and only add to it. */
#ifndef FULMEN_C_FULMEN_H
#define FULMEN_C_FULMEN_H

/* NOLINTBEGIN(modernize-*,performance-enum-size): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** One fit, with its model. Any number of threads may predict with it at once, and ask for derivatives or
 * metrics. Any other call needs it alone: if two calls clash, the later one is refused. */
typedef struct fulmen_trainer fulmen_trainer;

/** A kind of model that is written in C++. fulmen/c/model.h makes one. */
typedef struct fulmen_model fulmen_model;

/** What the functions return. */
enum {
  FULMEN_OK = 0,
  /** The call has done nothing, and the handle is as it was. */
  FULMEN_REFUSED = 1,
  /** The fit is over: it has failed, or was finished before. */
  FULMEN_ENDED = 2,
  /** The fit is over, as another rank has failed, died or called something else. */
  FULMEN_RANK_FAILED = 3
};

/** The types of an array's elements. */
enum {
  FULMEN_FLOAT32 = 1,
  FULMEN_FLOAT64 = 2,
  FULMEN_INT8 = 3,
  FULMEN_INT16 = 4,
  FULMEN_INT32 = 5,
  FULMEN_INT64 = 6,
  FULMEN_UINT8 = 7
};

/** Add it to an array's type if its memory is on the fit's device. See `fulmen_set_stream`. */
enum { FULMEN_ON_DEVICE = 256 };

/** Describes memory of yours. In inputs, targets and outputs, the first dimension counts the samples. Arrays
 * may differ in it, as a graph's nodes and edges do. */
typedef struct fulmen_array {
  /** The element whose indices are all 0. It may be null if there are no elements. */
  void* data;
  int32_t type;
  int32_t dimensions;
  const int64_t* shape;
  /** In elements; they may be negative. Null means C's order, without gaps. */
  const int64_t* strides;
} fulmen_array;

/** The ranks that train together. fulmen/c/mpi.h makes one of an MPI communicator. */
typedef struct fulmen_communicator {
  int32_t rank;
  int32_t size;
  /** Puts each rank's `bytes` bytes at `own` into `all`, by rank, and returns 0. Only `fulmen_create` calls
   * it. */
  int (*all_gather)(void* context, const void* own, void* all, size_t bytes);
  void* context;
} fulmen_communicator;

/** Why this thread's latest failed call has failed. The text lasts until the next one fails. */
const char* fulmen_last_error(void);

/** For a binding in another language: makes `why` this thread's last error, and returns FULMEN_REFUSED. */
int fulmen_refuse(const char* why);

/** Collective. Starts or resumes the fit that the YAML file `config` describes, and sets `*trainer`, to null
 * on failure. Without a `communicator`, the ranks are those that a launcher has started, if any. Without a
 * `model`, it is the file that the config names. A .pt2 file in the config's place gives a handle that only
 * predicts, and that needs no other rank unless it has a `communicator`. */
int fulmen_create(fulmen_trainer** trainer, const char* config, const fulmen_communicator* communicator,
                  const fulmen_model* model);

/** Has each checkpoint hold this rank's `block`, which must live until `fulmen_finish`. After a resume, this
 * call writes the saved contents to it. Call it before the first step, and again with the same name
 * whenever the block moves. */
int fulmen_register_state(fulmen_trainer* trainer, const char* name, const fulmen_array* block);

/** Collective. Trains on this rank's samples, which may be none. `loss` may be null; it gets the mean over
 * the samples of all ranks, or NaN if there are none. */
int fulmen_step(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count,
                const fulmen_array* targets, size_t target_count, double* loss);

/** Collective. Validates on this rank's samples, so that checkpoints and early stopping can act. `loss` may
 * be null; it gets the metric "val_loss", or NaN. */
int fulmen_validate(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count,
                    const fulmen_array* targets, size_t target_count, double* loss);

/** Writes the model's first outputs to `outputs`. It involves no other rank, and leaves the fit as it is. */
int fulmen_predict(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count,
                   const fulmen_array* outputs, size_t output_count);

/** The product of `output_gradients` with the Jacobian of `fulmen_predict`, as an adjoint needs it. It writes
 * the gradients of the first inputs. An array without elements leaves its input out. It involves no other
 * rank. */
int fulmen_input_gradient(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count,
                          const fulmen_array* output_gradients, size_t output_count,
                          const fulmen_array* input_gradients, size_t gradient_count);

/** The same with each sample's whole matrix, for the output with that number, from 0. Each of `jacobians` has
 * the shape [samples, output..., input...]. It is refused if the samples depend on each other. */
int fulmen_jacobian(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count, size_t output,
                    const fulmen_array* jacobians, size_t jacobian_count);

/** Collective. Begins a step whose loss is yours: writes what the model gives in training mode. */
int fulmen_forward(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count,
                   const fulmen_array* outputs, size_t output_count);

/** Collective. Takes that step, with the gradient of your loss with respect to this rank's outputs. The
 * ranks' parts add up. */
int fulmen_backward(fulmen_trainer* trainer, const fulmen_array* output_gradients, size_t output_count);

/** Names the stream, such as a cudaStream_t, that your arrays on the device belong to; null is the default
 * one. Each call then comes after the work that is queued there, and before what you queue next. */
int fulmen_set_stream(fulmen_trainer* trainer, void* stream);

/** Logs a value. It involves no other rank. From the next step, validation or finish on, the mean of the
 * ranks that logged it is a metric. */
int fulmen_log(fulmen_trainer* trainer, const char* name, double value);

/** These three give the same on every rank, and still work after `fulmen_finish`. */
int fulmen_metric(fulmen_trainer* trainer, const char* name, double* value);
int fulmen_global_step(fulmen_trainer* trainer, int64_t* step);
/** Sets `*stop` to 1 if a maximum is reached or a callback wants to stop, and otherwise to 0. */
int fulmen_should_stop(fulmen_trainer* trainer, int* stop);

/** Collective. Writes a checkpoint to `path`, or, if that is null, to checkpoints/saved.ckpt in the run's
 * folder. */
int fulmen_save(fulmen_trainer* trainer, const char* path);

/** Collective. Ends the fit, waits for its checkpoints and logs, and frees the model. */
int fulmen_finish(fulmen_trainer* trainer);

/** Frees the handle, which may be null. Without `fulmen_finish`, it saves nothing more. */
void fulmen_destroy(fulmen_trainer* trainer);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
