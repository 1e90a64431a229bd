#pragma once

#include <c10/core/Layout.h>
#include <c10/core/MemoryFormat.h>
#include <c10/core/ScalarType.h>
#include <nlohmann/json.hpp>

// How a .pt2 file describes a tensor. It has numbers of its own for types and layouts.
namespace fulmen::detail {

at::ScalarType element_type_of(const nlohmann::json& number);
at::Layout layout_of(const nlohmann::json& number);
at::MemoryFormat memory_format_of(const nlohmann::json& number);

std::int64_t number_of(at::ScalarType type);
std::int64_t number_of(at::Layout layout);
std::int64_t number_of(at::MemoryFormat format);

nlohmann::json cpu_device();
/// For a tensor on the CPU.
nlohmann::json tensor_meta(at::ScalarType type, const nlohmann::json& sizes, const nlohmann::json& strides);

}  // namespace fulmen::detail
