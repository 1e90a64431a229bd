#pragma once

#include <span>

#include <fulmen/c/fulmen.h>

/// What is behind the C API's handle. The shared library calls one that a program's own, older copy of Fulmen
/// has made, so this never changes, and each version of the API derives from the last.
struct fulmen_trainer {
  using Arrays = std::span<const fulmen_array>;

  virtual ~fulmen_trainer() = default;
  virtual bool has_ended() const = 0;
  virtual void register_state(const char* name, const fulmen_array& block) = 0;
  virtual void step(Arrays inputs, Arrays targets, double* loss) = 0;
  virtual void validate(Arrays inputs, Arrays targets, double* loss) = 0;
  virtual void predict(Arrays inputs, Arrays outputs) = 0;
  virtual void log(const char* name, double value) = 0;
  virtual double metric(const char* name) const = 0;
  virtual int64_t global_step() const = 0;
  virtual bool should_stop() const = 0;
  virtual void save(const char* path) = 0;
  virtual void finish() = 0;
};

/// With the calls of FULMEN_2.
struct fulmen_trainer_2 : fulmen_trainer {
  virtual void input_gradient(Arrays inputs, Arrays output_gradients, Arrays input_gradients) = 0;
  virtual void jacobian(Arrays inputs, size_t output, Arrays jacobians) = 0;
  virtual void forward(Arrays inputs, Arrays outputs) = 0;
  virtual void backward(Arrays output_gradients) = 0;
  virtual void set_stream(void* stream) = 0;
};
