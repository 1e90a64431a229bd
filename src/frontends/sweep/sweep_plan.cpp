#include "frontends/sweep/sweep_plan.h"

#include <cmath>

#include "base/core/random.h"
#include "base/core/text.h"
#include "frontends/config/config_file.h"

namespace fulmen::detail {
namespace {

constexpr std::int64_t most_trials = 10'000;

/// Keeps a mapping's entries in their order, with dotted names.
Binding bind_space(std::string name, Value& space) {
  return {.name = std::move(name), .set = [&space](const Value& given) {
            for (auto& [setting, values] : flatten(parse_map(given))) {
              if (!setting.empty()) space[setting] = std::move(values);
            }
          }};
}

/// `bits` chooses from a list, or from a range such as "uniform(0, 1)".
Value draw(const std::string& setting, const Value& range, std::uint64_t bits) {
  if (range.is<Value::List>() && !range.as_list().empty())
    return range.as_list()[bits % range.as_list().size()];
  const std::string text = range.is<std::string>() ? range.as_string() : "";
  const std::size_t open = text.find('(');
  const std::string kind = lower_case(text.substr(0, open));
  const bool is_log = kind.starts_with("log_");
  const bool is_whole = kind == "int" || kind == "log_int";
  if (open == std::string::npos || !text.ends_with(')') ||
      (!is_whole && kind != "uniform" && kind != "log_uniform")) {
    throw Error("random.", setting, " is ", printable(concat(range)),
                "; it must be a list, or uniform, log_uniform, int or log_int of (LOW, HIGH), in quotes "
                "within braces");
  }
  std::pair<double, double> ends;
  apply_options({bind_option(kind, ends)},
                Value::Dict{{kind, '[' + text.substr(open + 1, text.size() - open - 2) + ']'}},
                "random." + setting + ": ");
  const auto [low, high] = ends;
  const bool fits = is_whole
                        ? low == std::floor(low) && high == std::floor(high) && std::max(-low, high) < 1e15
                        : std::isfinite(high - low);
  OptionCheck("random").that(fits && low <= high && (!is_log || low > 0), setting, text,
                             concat("a range of ", is_whole ? "whole" : "finite", " numbers",
                                    is_log ? " above 0" : "", ", with the lower one first"));
  const double share = std::ldexp(static_cast<double>(bits >> 11U), -53);
  const double end = is_whole ? high + 1 : high;
  const double value =
      is_log ? std::exp(std::lerp(std::log(low), std::log(end), share)) : std::lerp(low, end, share);
  if (is_whole) return concat(static_cast<std::int64_t>(std::clamp(std::floor(value), low, high)));
  // Six digits read well, and are the same whichever library has computed the logarithm.
  return number_text(std::clamp(parse_real(concat(value)), low, high));
}

}  // namespace

SweepPlan::SweepPlan(const std::string& file, const Value::Dict& flags)
    : name(std::filesystem::path(file).stem()) {
  if (file.empty()) throw Error("sweep needs a file that says what to try, as in: sweep sweep.yaml");
  Value grid = Value::Dict();
  Value random = Value::Dict();
  std::optional<std::int64_t> draws;
  std::vector<Binding> entries = {bind_space("grid", grid),
                                  bind_option("halving", halving),
                                  bind_option("monitor", monitor),
                                  bind_option("name", name),
                                  bind_option("parallel", parallel),
                                  bind_space("random", random),
                                  bind_option("retry_failed", retry_failed),
                                  bind_option("seed", seed),
                                  bind_option("trials", draws),
                                  bind_option("written", written)};
  try {
    apply_options(entries, parse_map(read_config(parse_path(file))), "");
    entries.push_back(bind_option("as_trial", as_trial));
    apply_options(entries, flags, "sweep.");
    check(grid, random, draws);
    list_trials(grid, random, draws.value_or(1));
  } catch (const Error& error) {
    throw Error("in the sweep ", std::quoted(file), ": ", error.what());
  }
}

void SweepPlan::check(const Value& grid, const Value& random, std::optional<std::int64_t> draws) const {
  if (!monitor) throw Error("there is no monitor; add a line such as monitor: minimize(val_loss)");
  if (grid.as_dict().empty() && random.as_dict().empty())
    throw Error("there is nothing to try; add grid or random");
  if (random.as_dict().empty() == draws.has_value()) {
    throw Error("random and trials go together: trials says how often to draw; set both or neither");
  }
  const OptionCheck check("sweep");
  check.at_least(1, "trials", draws);
  check.at_least(1, "parallel", parallel);
  check.that(!name.empty() && !name.starts_with('.') && name.find('/') == std::string::npos, "name",
             std::quoted(name), "the name of one folder");
  for (const Value* space : {&grid, &random}) {
    for (const auto& entry : space->as_dict()) {
      const std::string& setting = entry.first.as_string();
      if (space == &grid && random.find(setting) != nullptr)
        throw Error(setting, " is in both grid and random; keep one");
      const std::set<std::string> own = {"ckpt_path", "trainer.default_root_dir", "trainer.remote_dir",
                                         "trainer.run_name"};
      if (own.contains(lower_case(setting)))
        throw Error("the sweep sets ", setting, " for each trial; leave it out");
    }
  }
  if (!halving) return;
  if (halving->min_epochs.has_value() == halving->min_steps.has_value()) {
    throw Error("halving needs either min_epochs or min_steps, as the length of its first rung");
  }
  const std::int64_t first = halving->min_epochs.value_or(halving->min_steps.value_or(0));
  check.that(first >= 1 && first <= INT32_MAX, "the first rung of halving", first, "from 1 to 2147483647");
  check.that(halving->factor >= 2 && halving->factor <= most_trials, "halving.factor", halving->factor,
             concat("from 2 to ", most_trials));
}

void SweepPlan::list_trials(const Value& grid, const Value& random, std::int64_t draws) {
  const auto expect_room = [](std::size_t points, std::int64_t each) {
    if (each > most_trials / static_cast<std::int64_t>(points)) {
      throw Error("it has more trials than the limit of ", most_trials, "; split it");
    }
  };
  std::vector<Value::Dict> points(1);
  for (const auto& [setting, values] : grid.as_dict()) {
    const bool is_list =
        values.is<Value::List>() || (values.is<std::string>() && values.as_string().starts_with('['));
    const Value::List choices = is_list ? parse_list(values) : Value::List();
    OptionCheck("grid").that(!choices.empty(), setting.as_string(), values,
                             "a list of values, such as [1, 2]");
    expect_room(points.size(), std::ssize(choices));
    for (const Value::Dict& point : std::exchange(points, {})) {
      for (const Value& choice : choices) points.emplace_back(point).emplace_back(setting, choice);
    }
  }
  expect_room(points.size(), draws);
  // More draws add trials at the end, and leave the earlier ones as they are.
  for (std::uint64_t number = 0; std::cmp_less(number, draws); ++number) {
    for (const Value::Dict& point : points) {
      Value::Dict& trial = trials_.emplace_back(point);
      for (const auto& [setting, range] : random.as_dict()) {
        const std::uint64_t bits =
            mix({static_cast<std::uint64_t>(seed), hash_of(setting.as_string()), number});
        trial.emplace_back(setting, draw(setting.as_string(), range, bits));
      }
    }
  }
}

std::string SweepPlan::name_of(std::size_t trial) {
  return concat("trial_", std::setw(3), std::setfill('0'), trial);
}

std::string setting_text(const Value& value) {
  if (value.is_none()) return "null";
  if (value.is<std::string>()) return value.as_string();
  std::vector<std::string> parts;
  if (value.is<Value::List>()) {
    std::ranges::transform(value.as_list(), std::back_inserter(parts), setting_text);
    return '[' + join(parts, parts.size()) + ']';
  }
  for (const auto& [key, item] : value.as_dict())
    parts.push_back(key.as_string() + ": " + setting_text(item));
  return '{' + join(parts, parts.size()) + '}';
}

}  // namespace fulmen::detail
