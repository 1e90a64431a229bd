#pragma once

#include <optional>

#include "distributed/backends.h"
#include "distributed/group.h"
#include "distributed/rendezvous.h"

namespace fulmen::detail {

/// A group's backends, and waits on them that end when the job does.
class Group::Links {
 public:
  Links(const Placement& place, const JobSettings& settings, Meeting meeting, const Supervision& given);

  /// Starts the clock for a collective. With a `failure`, running out of time ends the job for that cause.
  void begin(std::string_view name, Patience patience, std::optional<std::string> failure = std::nullopt);

  /// Every rank's `bytes`, which have one size.
  std::vector<std::string> gather(std::string_view bytes);

  void connect_device(const torch::Device& device, const MakeBackend& make);
  bool reaches(const at::Tensor& tensor) const;
  /// `early` is for sums that start with no exchange before them.
  c10d::Backend& backend_for(const at::Tensor& tensor, bool early);

  struct Pending {
    c10::intrusive_ptr<c10d::Work> work;
    at::Tensor tensor;
    /// For a tensor that no backend reaches, its stand-in on the CPU.
    at::Tensor staged;
  };
  void await(const Pending& pending);

  /// Drops sums that some ranks started and others never will.
  void abandon_sums();

  Lifeline lifeline;
  Supervision supervision;
  std::chrono::milliseconds timeout;
  std::vector<Pending> sums;

 private:
  Store fresh_store();
  Backend connect_gloo();
  void await_on_host(const c10::intrusive_ptr<c10d::Work>& work);
  /// Throws if the job has failed.
  void check();
  void disconnect_device();
  void idle();
  [[noreturn]] void blame(const std::string& symptom);

  const Placement& place_;
  Store store_;
  std::string address_;
  std::string network_interface_;
  int backends_made_ = 0;
  bool shared_memory_ = false;
  // Apart, so that an exchange is never paired with a sum that another rank started early.
  Backend control_;
  Backend data_;
  std::optional<torch::Device> device_;
  Backend on_device_;

  struct Wait {
    std::string name;
    Patience patience = Patience::until_timeout;
    std::optional<std::string> failure;
    std::chrono::steady_clock::time_point last_look;
    std::chrono::steady_clock::duration waited{};
    bool warned = false;
  } wait_;
};

}  // namespace fulmen::detail
