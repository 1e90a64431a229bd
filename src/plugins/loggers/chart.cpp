#include "plugins/loggers/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

constexpr double panel_width = 440;
constexpr double panel_height = 290;
constexpr double left = 62;
constexpr double right = panel_width - 22;
constexpr double top = 62;
constexpr double bottom = panel_height - 42;
// Okabe and Ito's colours, which colour-blind readers can tell apart.
constexpr std::array<const char*, 4> colours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7"};

using Panel = std::vector<std::pair<std::string, const Curve*>>;

/// Fits a name into an element, and into about that many characters.
std::string label(const std::string& name, std::size_t most) {
  std::string text;
  std::size_t characters = 0;
  for (const char c : printable(name)) {
    if ((static_cast<unsigned char>(c) & 0xc0U) != 0x80 && ++characters > most) return text + "…";
    text += c == '&' || c == '<' || c == '>' ? concat("&#", static_cast<int>(c), ';') : std::string(1, c);
  }
  return text;
}

std::string title_of(std::string name) {
  for (const std::string_view prefix : {"train", "validation", "val"}) {
    if (name.starts_with(prefix) && name.size() > prefix.size() + 1 &&
        name.find_first_of("_/") == prefix.size()) {
      name.erase(0, prefix.size() + 1);
    }
  }
  for (const std::string_view suffix : {"_step", "_epoch"}) {
    if (name.ends_with(suffix) && name != suffix) name.resize(name.size() - suffix.size());
  }
  return name;
}

/// Maps values to pixels, with round ticks.
class Axis {
 public:
  Axis(double low, double high, double from, double to, bool whole) : from_(from), to_(to) {
    if (high - low <= 1e-5 * std::abs(high) || high - low < 1e-30) {
      const double margin = std::max(std::abs(high) * 0.05, high == 0 || whole ? 1 : 1e-30);
      low -= whole ? 0 : margin;
      high += margin;
    }
    const double rough = std::max((high - low) / 5, whole ? 1.0 : 0.0);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {10, 5, 2, 1}) tick_ = factor * power >= rough ? factor * power : tick_;
    low_ = whole ? low : std::floor(low / tick_) * tick_;
    high_ = whole ? high : std::ceil(high / tick_) * tick_;
  }

  double operator()(double value) const {
    return std::round(10 * std::lerp(from_, to_, (value - low_) / (high_ - low_))) / 10;
  }

  std::vector<double> ticks() const {
    std::vector<double> all;
    for (auto i = std::llround(std::ceil((low_ / tick_) - 1e-9));
         static_cast<double>(i) <= (high_ / tick_) + 1e-9; ++i) {
      all.push_back(static_cast<double>(i) * tick_);
    }
    return all;
  }

 private:
  double from_, to_;
  double low_ = 0;
  double high_ = 0;
  double tick_ = 0;
};

std::string tick_text(double value) {
  const double size = std::abs(value);
  if (size >= 1e4 && size < 1e9) return size >= 1e6 ? concat(value / 1e6, 'M') : concat(value / 1e3, 'k');
  return concat(value);
}

std::string text(double x, double y, const char* style, const std::string& contents) {
  return concat("<text x='", x, "' y='", y, "' ", style, '>', contents, "</text>\n");
}

std::string draw_curve(const Curve& curve, const Axis& x, const Axis& y, const char* colour) {
  std::string points;
  std::string dots;
  for (std::size_t i = 0; i < curve.steps.size(); ++i) {
    points += concat(x(curve.steps[i]), ',', y(curve.values[i]), ' ');
    if (curve.steps.size() <= 20) {
      dots += concat("<circle cx='", x(curve.steps[i]), "' cy='", y(curve.values[i]), "' r='3'/>");
    }
  }
  return concat("<polyline points='", points, "' fill='none' stroke='", colour, "' stroke-width='",
                dots.empty() ? 1.3 : 2, "' stroke-linejoin='round'/>\n<g fill='", colour, "'>", dots,
                "</g>\n");
}

std::string draw_panel(const std::string& title, const Panel& panel, double last_step,
                       std::optional<std::int64_t> best_step) {
  double low = panel.front().second->values.front();
  double high = low;
  for (const auto& entry : panel) {
    low = std::min(low, std::ranges::min(entry.second->values));
    high = std::max(high, std::ranges::max(entry.second->values));
  }
  const Axis x(0, last_step, left, right, true);
  const Axis y(low, high, bottom, top, false);

  std::string svg = text(left, 26, "font-size='15' font-weight='600' fill='#1f2328'", label(title, 40));
  for (const double tick : y.ticks()) {
    svg += concat("<path d='M", left, ' ', y(tick), 'H', right, "' stroke='#e6e8eb'/>") +
           text(left - 8, y(tick) + 4, "text-anchor='end'", tick_text(tick));
  }
  for (const double tick : x.ticks()) {
    svg += text(x(tick), bottom + 17, "text-anchor='middle'", tick_text(tick));
  }
  svg += text((left + right) / 2, bottom + 34, "text-anchor='middle'", "step");
  if (best_step) {
    const double place = x(static_cast<double>(*best_step));
    const bool late = place > (left + right) / 2;
    svg +=
        concat("<path d='M", place, ' ', top, 'V', bottom, "' stroke='#59636e' stroke-dasharray='4 3'/>") +
        text(place, top - 4, late ? "text-anchor='end' font-size='10'" : "font-size='10'", "best checkpoint");
  }
  const double share = (right - left) / static_cast<double>(std::max<std::size_t>(panel.size(), 3));
  for (std::size_t i = 0; i < panel.size(); ++i) {
    const char* colour = colours.at(i % colours.size());
    const double place = std::round(left + (share * static_cast<double>(i)));
    svg += draw_curve(*panel[i].second, x, y, colour) +
           concat("<path d='M", place, " 40h12' stroke='", colour, "' stroke-width='3'/>") +
           text(place + 16, 44, "", label(panel[i].first, static_cast<std::size_t>(share / 7)));
  }
  return svg;
}

}  // namespace

std::string draw_chart(const std::map<std::string, Curve>& curves, std::optional<std::int64_t> best_step) {
  std::map<std::string, Panel> panels;
  auto last_step = static_cast<double>(best_step.value_or(0));
  for (const auto& [name, curve] : curves) {
    if (curve.steps.empty() || curve.steps.size() != curve.values.size()) continue;
    panels[title_of(name)].emplace_back(name, &curve);
    last_step = std::max(last_step, std::ranges::max(curve.steps));
  }
  const std::size_t columns = panels.size() > 1 ? 2 : 1;
  const std::size_t rows = (panels.size() + columns - 1) / columns;
  const double width = panel_width * static_cast<double>(columns);
  const double height = panel_height * static_cast<double>(rows);
  std::string svg = concat("<svg xmlns='http://www.w3.org/2000/svg' width='", width, "' height='", height,
                           "' viewBox='0 0 ", width, ' ', height,
                           "' font-family='system-ui, sans-serif' font-size='11' fill='#59636e'>\n<rect "
                           "width='100%' height='100%' fill='#fff'/>\n");
  for (std::size_t i = 0; const auto& [title, panel] : panels) {
    const std::size_t row = i / columns;
    svg += concat("<g transform='translate(", panel_width * static_cast<double>(i++ % columns), ' ',
                  panel_height * static_cast<double>(row), ")'>\n",
                  draw_panel(title, panel, last_step, best_step), "</g>\n");
  }
  return svg + "</svg>\n";
}

}  // namespace fulmen::detail
