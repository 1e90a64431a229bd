#pragma once

#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <torch/types.h>

#include <fulmen/core/error.h>
#include <fulmen/data/batch.h>

namespace fulmen {

template <class Sample>
auto collate(const std::vector<Sample>& samples);

namespace detail {

at::Tensor stack_samples(const std::vector<at::Tensor>& samples);

/// Collates one part of each sample.
template <class Sample, class Pick>
auto collate_part(const std::vector<Sample>& samples, const Pick& pick) {
  std::vector<std::decay_t<decltype(pick(samples.front()))>> parts;
  parts.reserve(samples.size());
  for (const Sample& sample : samples) parts.push_back(pick(sample));
  return fulmen::collate(parts);
}

template <class Sample, std::size_t... Index>
auto collate_members(const std::vector<Sample>& samples, std::index_sequence<Index...>) {
  return std::make_tuple(
      collate_part(samples, [](const Sample& one) { return std::get<Index>(members(one)); })...);
}

template <Record Sample>
auto collate_record(const std::vector<Sample>& samples) {
  constexpr std::size_t size = std::tuple_size_v<decltype(members(samples.front()))>;
  auto parts = collate_members(samples, std::make_index_sequence<size>());
  if constexpr (ExampleLike<Sample>) {
    return std::apply(
        []<class Data, class Target>(const Data& data, const Target& target) {
          return torch::data::Example<Data, Target>(data, target);
        },
        parts);
  } else if constexpr (requires(Sample batch) { members(batch) = std::move(parts); }) {
    Sample batch{};
    members(batch) = std::move(parts);
    return batch;
  } else {
    static_assert(
        !HasFields<Sample>,
        "To be both sample and batch, a struct must hold tensors; or give dataset_loader a collate function");
    if constexpr (requires { samples.front().second; }) {
      return std::make_from_tuple<
          std::pair<std::tuple_element_t<0, decltype(parts)>, std::tuple_element_t<1, decltype(parts)>>>(
          parts);
    } else {
      return parts;
    }
  }
}

template <class Sample, class Shape>
void expect_alike(const std::vector<Sample>& samples, const Shape& shape, const char* what) {
  for (const Sample& sample : samples) {
    if (shape(sample) == shape(samples.front())) continue;
    throw Error("collate: the samples of a batch differ in ", what,
                "; give dataset_loader a collate function");
  }
}

}  // namespace detail

/// Makes one batch of several samples. Tensors are stacked, numbers become a tensor and strings a vector;
/// structs with `FULMEN_FIELDS`, examples, tuples, optionals, vectors and maps are collated part by part.
template <class Sample>
auto collate(const std::vector<Sample>& samples) {
  if (samples.empty()) throw Error("collate: there are no samples");
  if constexpr (std::same_as<Sample, at::Tensor>) {
    return detail::stack_samples(samples);
  } else if constexpr (std::is_arithmetic_v<Sample>) {
    using Element =
        std::conditional_t<std::integral<Sample> && !std::same_as<Sample, bool>, std::int64_t, Sample>;
    at::Tensor batch = torch::empty({std::ssize(samples)}, c10::CppTypeToScalarType<Element>::value);
    std::copy(samples.begin(), samples.end(), batch.data_ptr<Element>());
    return batch;
  } else if constexpr (std::same_as<Sample, std::string>) {
    return samples;
  } else if constexpr (detail::Record<Sample>) {
    return detail::collate_record(samples);
  } else if constexpr (detail::OptionalLike<Sample>) {
    detail::expect_alike(
        samples, [](const Sample& one) { return one.has_value(); }, "whether an optional is set");
    const auto present = [&] {
      return detail::collate_part(samples, [](const Sample& one) { return *one; });
    };
    return samples.front() ? std::optional(present()) : std::nullopt;
  } else if constexpr (detail::MapLike<Sample>) {
    const auto part = [&](const typename Sample::key_type& key) {
      detail::expect_alike(
          samples, [&](const Sample& one) { return std::pair(one.size(), one.count(key)); }, "their keys");
      return detail::collate_part(samples, [&](const Sample& one) { return one.at(key); });
    };
    using Part = decltype(part({}));
    std::conditional_t<std::same_as<Part, typename Sample::mapped_type>, Sample,
                       std::map<typename Sample::key_type, Part>>
        batch;
    for (const auto& entry : samples.front()) batch.emplace(entry.first, part(entry.first));
    return batch;
  } else {
    static_assert(detail::Sequence<Sample>,
                  "Fulmen cannot collate this type; list its members with FULMEN_FIELDS");
    detail::expect_alike(samples, [](const Sample& one) { return one.size(); }, "the length of a vector");
    const auto part = [&](std::size_t i) {
      return detail::collate_part(samples, [i](const Sample& one) { return one[i]; });
    };
    std::vector<decltype(part(0))> batch;
    batch.reserve(samples.front().size());
    for (std::size_t i = 0; i < samples.front().size(); ++i) batch.push_back(part(i));
    return batch;
  }
}

}  // namespace fulmen
