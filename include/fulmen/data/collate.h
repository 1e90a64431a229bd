#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <torch/types.h>

#include <fulmen/core/error.h>
#include <fulmen/data/batch.h>

namespace fulmen {

namespace detail {

/// Makes one tensor of the same tensor of each sample. It is called in the order of a sample's members.
using Stack = std::function<at::Tensor(const std::vector<at::Tensor>&)>;

at::Tensor stack_samples(const std::vector<at::Tensor>& samples);
/// Pads with the value for a sample's tensor number `place`.
at::Tensor pad_samples(const std::vector<at::Tensor>& samples, const std::vector<double>& values,
                       std::size_t place);

template <class Sample>
auto collate_with(const Stack& stack, const std::vector<Sample>& samples);

/// Collates one part of each sample.
template <class Sample, class Pick>
auto collate_part(const Stack& stack, const std::vector<Sample>& samples, const Pick& pick) {
  std::vector<std::decay_t<decltype(pick(samples.front()))>> parts;
  parts.reserve(samples.size());
  for (const Sample& sample : samples) parts.push_back(pick(sample));
  return detail::collate_with(stack, parts);
}

template <class Sample, std::size_t... Index>
auto collate_members(const Stack& stack, const std::vector<Sample>& samples, std::index_sequence<Index...>) {
  const auto part = [&]<std::size_t Member>(std::integral_constant<std::size_t, Member>) {
    return collate_part(stack, samples, [](const Sample& one) { return std::get<Member>(members(one)); });
  };
  // Unlike a function's arguments, what stands in braces is evaluated in order.
  return std::tuple<decltype(part(std::integral_constant<std::size_t, Index>()))...>{
      part(std::integral_constant<std::size_t, Index>())...};
}

template <Record Sample>
auto collate_record(const Stack& stack, const std::vector<Sample>& samples) {
  constexpr std::size_t size = std::tuple_size_v<decltype(members(samples.front()))>;
  auto parts = collate_members(stack, samples, std::make_index_sequence<size>());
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

template <class Sample>
auto collate_with(const Stack& stack, const std::vector<Sample>& samples) {
  if (samples.empty()) throw Error("collate: there are no samples");
  if constexpr (std::same_as<Sample, at::Tensor>) {
    return stack(samples);
  } else if constexpr (std::is_arithmetic_v<Sample>) {
    using Element =
        std::conditional_t<std::integral<Sample> && !std::same_as<Sample, bool>, std::int64_t, Sample>;
    at::Tensor batch = torch::empty({std::ssize(samples)}, c10::CppTypeToScalarType<Element>::value);
    std::copy(samples.begin(), samples.end(), batch.data_ptr<Element>());
    return batch;
  } else if constexpr (std::same_as<Sample, std::string>) {
    return samples;
  } else if constexpr (Record<Sample>) {
    return collate_record(stack, samples);
  } else if constexpr (OptionalLike<Sample>) {
    expect_alike(samples, [](const Sample& one) { return one.has_value(); }, "whether an optional is set");
    const auto present = [&] { return collate_part(stack, samples, [](const Sample& one) { return *one; }); };
    return samples.front() ? std::optional(present()) : std::nullopt;
  } else if constexpr (MapLike<Sample>) {
    const auto part = [&](const typename Sample::key_type& key) {
      expect_alike(
          samples, [&](const Sample& one) { return std::pair(one.size(), one.count(key)); }, "their keys");
      return collate_part(stack, samples, [&](const Sample& one) { return one.at(key); });
    };
    using Part = decltype(part({}));
    std::conditional_t<std::same_as<Part, typename Sample::mapped_type>, Sample,
                       std::map<typename Sample::key_type, Part>>
        batch;
    for (const auto& entry : samples.front()) batch.emplace(entry.first, part(entry.first));
    return batch;
  } else {
    static_assert(Sequence<Sample>, "Fulmen cannot collate this type; list its members with FULMEN_FIELDS");
    expect_alike(samples, [](const Sample& one) { return one.size(); }, "the length of a vector");
    const auto part = [&](std::size_t i) {
      return collate_part(stack, samples, [i](const Sample& one) { return one[i]; });
    };
    std::vector<decltype(part(0))> batch;
    batch.reserve(samples.front().size());
    for (std::size_t i = 0; i < samples.front().size(); ++i) batch.push_back(part(i));
    return batch;
  }
}

}  // namespace detail

/// Makes one batch of several samples. Tensors are stacked, numbers become a tensor and strings a vector;
/// structs with `FULMEN_FIELDS`, examples, tuples, optionals, vectors and maps are collated part by part.
template <class Sample>
auto collate(const std::vector<Sample>& samples) {
  return detail::collate_with(detail::stack_samples, samples);
}

/// A collate function for `dataset_loader` that first pads each tensor at its end, in every dimension, to the
/// largest in the batch. `values` has one value for all, or one for each of a sample's tensors, in order.
///
///     fulmen::dataset_loader(size, get, fulmen::pad_collate({0, -100}), {.batch_size = 32})
inline auto pad_collate(std::vector<double> values = {0}) {
  return [values = std::move(values)]<class Sample>(const std::vector<Sample>& samples) {
    std::size_t padded = 0;
    auto batch = detail::collate_with(
        [&](const std::vector<at::Tensor>& tensors) {
          return detail::pad_samples(tensors, values, padded++);
        },
        samples);
    if (values.size() > std::max<std::size_t>(padded, 1)) {
      throw Error("pad_collate: there are ", values.size(), " values for a sample's ", padded,
                  " tensors; give one for each");
    }
    return batch;
  };
}

}  // namespace fulmen
