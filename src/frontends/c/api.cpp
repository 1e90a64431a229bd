// The C API: it checks pointers, and turns exceptions into a status and a text.
#include <cfenv>

#include <c10/util/ScopeExit.h>

#include "base/core/messages.h"
#include "frontends/c/file_solver_model.h"
#include "frontends/solver/handle.h"

namespace {

using fulmen::Error;

thread_local std::string last_error;

/// Solvers are often built to trap on a NaN or an overflow, which LibTorch's kernels make as a matter of
/// course. The result puts the solver's traps and flags back.
auto without_traps() {
  std::fenv_t solvers;
  std::feholdexcept(&solvers);
  return c10::make_scope_exit([solvers] { std::fesetenv(&solvers); });
}

int failed(const char* function, int status) noexcept {
  try {
    const std::string start = std::string(function) + ": ";
    last_error = fulmen::detail::describe(std::current_exception());
    if (!last_error.starts_with(start)) last_error.insert(0, start);
  } catch (...) {
    last_error = "out of memory";  // It is short enough to need none.
  }
  return status;
}

template <class Work>
int attempt(const char* function, const fulmen_trainer* trainer, const Work& work) noexcept {
  const auto calm = without_traps();
  try {
    work();
    return FULMEN_OK;
  } catch (const fulmen::JobError&) {
    return failed(function, FULMEN_RANK_FAILED);
  } catch (...) {
    return failed(function, trainer != nullptr && trainer->has_ended() ? FULMEN_ENDED : FULMEN_REFUSED);
  }
}

template <class Work>
int on_handle(const char* function, const fulmen_trainer* trainer, const Work& work) noexcept {
  return attempt(function, trainer, [&] {
    if (trainer == nullptr) throw Error("the handle is null; create it first, and see that this succeeds");
    work();
  });
}

fulmen_trainer_2& in_version_2(fulmen_trainer* trainer) {
  if (auto* const newer = dynamic_cast<fulmen_trainer_2*>(trainer)) return *newer;
  throw Error("the model in C++ was built with a release of Fulmen that lacks this call; build it again");
}

template <class T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(name, " is null");
  return pointer;
}

fulmen_trainer::Arrays arrays(const fulmen_array* first, std::size_t count, const char* name) {
  return {count > 0 ? given(first, name) : first, count};
}

}  // namespace

const char* fulmen_last_error() {
  return last_error.c_str();
}

int fulmen_refuse(const char* why) try {
  last_error = why != nullptr ? why : "";
  return FULMEN_REFUSED;
} catch (const std::bad_alloc&) {
  return failed("refuse", FULMEN_REFUSED);
}

int fulmen_create(fulmen_trainer** trainer, const char* config, const fulmen_communicator* communicator,
                  const fulmen_model* model) {
  using namespace fulmen::detail;
  return attempt("create", nullptr, [&] {
    *given(trainer, "the place for the handle") = nullptr;
    *trainer = model != nullptr ? model->create(config, communicator)
                                : create_handle(file_solver_model(), config, communicator);
  });
}

int fulmen_register_state(fulmen_trainer* trainer, const char* name, const fulmen_array* block) {
  return on_handle("register_state", trainer,
                   [&] { trainer->register_state(given(name, "the name"), *given(block, "the block")); });
}

int fulmen_step(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count,
                const fulmen_array* targets, size_t target_count, double* loss) {
  return on_handle("step", trainer, [&] {
    trainer->step(arrays(inputs, input_count, "inputs"), arrays(targets, target_count, "targets"), loss);
  });
}

int fulmen_validate(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count,
                    const fulmen_array* targets, size_t target_count, double* loss) {
  return on_handle("validate", trainer, [&] {
    trainer->validate(arrays(inputs, input_count, "inputs"), arrays(targets, target_count, "targets"), loss);
  });
}

int fulmen_predict(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count,
                   const fulmen_array* outputs, size_t output_count) {
  return on_handle("predict", trainer, [&] {
    trainer->predict(arrays(inputs, input_count, "inputs"), arrays(outputs, output_count, "outputs"));
  });
}

int fulmen_input_gradient(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count,
                          const fulmen_array* output_gradients, size_t output_count,
                          const fulmen_array* input_gradients, size_t gradient_count) {
  return on_handle("input_gradient", trainer, [&] {
    in_version_2(trainer).input_gradient(arrays(inputs, input_count, "inputs"),
                                         arrays(output_gradients, output_count, "output_gradients"),
                                         arrays(input_gradients, gradient_count, "input_gradients"));
  });
}

int fulmen_jacobian(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count, size_t output,
                    const fulmen_array* jacobians, size_t jacobian_count) {
  return on_handle("jacobian", trainer, [&] {
    in_version_2(trainer).jacobian(arrays(inputs, input_count, "inputs"), output,
                                   arrays(jacobians, jacobian_count, "jacobians"));
  });
}

int fulmen_forward(fulmen_trainer* trainer, const fulmen_array* inputs, size_t input_count,
                   const fulmen_array* outputs, size_t output_count) {
  return on_handle("forward", trainer, [&] {
    in_version_2(trainer).forward(arrays(inputs, input_count, "inputs"),
                                  arrays(outputs, output_count, "outputs"));
  });
}

int fulmen_backward(fulmen_trainer* trainer, const fulmen_array* output_gradients, size_t output_count) {
  return on_handle("backward", trainer, [&] {
    in_version_2(trainer).backward(arrays(output_gradients, output_count, "output_gradients"));
  });
}

int fulmen_set_stream(fulmen_trainer* trainer, void* stream) {
  return on_handle("set_stream", trainer, [&] { in_version_2(trainer).set_stream(stream); });
}

int fulmen_log(fulmen_trainer* trainer, const char* name, double value) {
  return on_handle("log", trainer, [&] { trainer->log(given(name, "the name"), value); });
}

int fulmen_metric(fulmen_trainer* trainer, const char* name, double* value) {
  return on_handle("metric", trainer, [&] {
    *given(value, "the place for the value") = trainer->metric(given(name, "the name"));
  });
}

int fulmen_global_step(fulmen_trainer* trainer, int64_t* step) {
  return on_handle("global_step", trainer,
                   [&] { *given(step, "the place for the step") = trainer->global_step(); });
}

int fulmen_should_stop(fulmen_trainer* trainer, int* stop) {
  return on_handle("should_stop", trainer,
                   [&] { *given(stop, "the place for the answer") = trainer->should_stop() ? 1 : 0; });
}

int fulmen_save(fulmen_trainer* trainer, const char* path) {
  return on_handle("save", trainer, [&] { trainer->save(path); });
}

int fulmen_finish(fulmen_trainer* trainer) {
  return on_handle("finish", trainer, [&] { trainer->finish(); });
}

void fulmen_destroy(fulmen_trainer* trainer) {
  const auto calm = without_traps();
  delete trainer;
}
