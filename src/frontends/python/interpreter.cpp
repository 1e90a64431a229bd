#include "frontends/python/interpreter.h"

#include <pthread.h>

#include <torch/csrc/Exceptions.h>

#include <fulmen/distributed/job.h>

#include "base/core/foreign_errors.h"

namespace fulmen::python {
namespace {

// The module owns them.
py::handle error_type;
py::handle job_error_type;

thread_local int open_engine_scopes = 0;
/// It is there during a fork that the engine makes. Python looks after its own.
thread_local std::optional<PyGILState_STATE> gil_for_fork;

void before_fork() {
  if (open_engine_scopes == 0 || PyGILState_Check() != 0) return;
  gil_for_fork = PyGILState_Ensure();
  PyOS_BeforeFork();
}

template <void (*Tell)()>
void after_fork() {
  if (const auto state = std::exchange(gil_for_fork, std::nullopt)) {
    Tell();
    PyGILState_Release(*state);
  }
}

void raise_in_python(
    std::exception_ptr exception) {  // NOLINT(*-unnecessary-value-param): pybind11's signature
  try {
    std::rethrow_exception(exception);
  } catch (const PythonError& error) {
    py::set_error(py::type::handle_of(error.exception()), error.exception());
  } catch (const JobError& error) {
    py::set_error(job_error_type, to_python(error.what()));
  } catch (const Error& error) {
    py::set_error(error_type, to_python(error.what()));
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (...) {
    torch::translate_exception_to_python(exception);
  }
}

// Paths may hold any bytes.
std::string text_of(py::handle text) {
  return text.attr("encode")("utf-8", "surrogateescape").cast<std::string>();
}

py::object python_text(const std::string& text) {
  return py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape"));
}

std::string traceback_of(const py::error_already_set& error) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  const py::object lines = py::module_::import("traceback").attr("format_exception")(error.value());
  return text_of(py::str("").attr("join")(lines).attr("rstrip")());
}

/// What a Python function raises in the backward pass comes from autograd, and not through `with_python`.
std::optional<std::string> describe_from_autograd(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (python_error& error) {
    const py::gil_scoped_acquire gil;
    error.restore();
    return PyErr_Occurred() != nullptr ? std::optional(traceback_of(py::error_already_set())) : std::nullopt;
  } catch (...) {
    return std::nullopt;
  }
}

}  // namespace

Held::Held(py::object object) {
  if (object.is_none()) return;
  const auto drop = [](const py::object* held) {
    const py::gil_scoped_acquire gil;
    delete held;
  };
  object_ = {new py::object(std::move(object)), drop};
}

void throw_to_engine(const py::error_already_set& error) {
  // The engine has thrown this one, and knows by its type that the other ranks have been told.
  if (error.matches(job_error_type)) throw JobError(text_of(py::str(error.value())));
  throw PythonError(traceback_of(error), Held(error.value()));
}

EngineScope::EngineScope() {
  ++open_engine_scopes;
}

EngineScope::~EngineScope() {
  --open_engine_scopes;
}

py::object exception_object(const std::exception_ptr& exception) {
  raise_in_python(exception);
  return py::error_already_set().value();
}

void join_interpreter(py::module_& module) {
  error_type = py::exception<Error>(module, "Error", PyExc_RuntimeError);
  job_error_type = py::exception<JobError>(module, "JobError", error_type);
  error_type.attr("__doc__") = "What Fulmen raises. The message names the value at fault and the remedy.";
  job_error_type.attr("__doc__") =
      "Another rank has failed, died or called something else. The message has its traceback.";
  py::register_local_exception_translator(raise_in_python);
  detail::describe_foreign = describe_from_autograd;
  pthread_atfork(before_fork, after_fork<PyOS_AfterFork_Parent>, after_fork<PyOS_AfterFork_Child>);
}

Value to_engine(py::handle object) {
  if (object.is_none()) return {};
  if (py::isinstance<py::bool_>(object)) return object.cast<bool>();
  if (py::isinstance<py::int_>(object)) return object.cast<std::int64_t>();
  if (py::isinstance<py::float_>(object)) return object.cast<double>();
  if (py::isinstance<py::str>(object)) return text_of(object);
  if (py::isinstance<py::dict>(object)) {
    Value::Dict entries;
    for (const auto& [key, item] : object.cast<py::dict>())
      entries.emplace_back(to_engine(key), to_engine(item));
    return entries;
  }
  if (!py::isinstance<py::list>(object) && !py::isinstance<py::tuple>(object))
    return object.cast<at::Tensor>();
  Value::List items;
  for (const py::handle item : object) items.push_back(to_engine(item));
  return py::isinstance<py::list>(object) ? Value(std::move(items)) : Value(Value::Tuple{std::move(items)});
}

py::object to_python(const Value& value) {
  if (value.is_none()) return py::none();
  if (value.is<bool>()) return py::bool_(value.as_bool());
  if (value.is<std::int64_t>()) return py::int_(value.as_int());
  if (value.is<double>()) return py::float_(value.as_double());
  if (value.is<std::string>()) return python_text(value.as_string());
  if (value.is<at::Tensor>()) return py::cast(value.as_tensor());
  if (value.is<Value::Dict>()) {
    py::dict entries;
    for (const auto& [key, item] : value.as_dict()) entries[to_python(key)] = to_python(item);
    return entries;
  }
  py::list items;
  for (const Value& item : value.as_list()) items.append(to_python(item));
  return value.is<Value::Tuple>() ? py::object(py::tuple(items)) : py::object(items);
}

py::object copy_to_python(Value value) {
  value.for_each_tensor([](at::Tensor& tensor) { tensor = tensor.detach().clone(); });
  return to_python(value);
}

}  // namespace fulmen::python
