#pragma once

#include <fulmen/loggers/svg_logger.h>

namespace fulmen::detail {

/// An SVG document with a panel for each kind of metric.
std::string draw_chart(const std::map<std::string, Curve>& curves, std::optional<std::int64_t> best_step);

}  // namespace fulmen::detail
