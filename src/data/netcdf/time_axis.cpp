#include "data/netcdf/time_axis.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <iomanip>
#include <map>
#include <regex>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

constexpr double seconds_of_a_day = 86'400;

/// The one name of a calendar that has several.
std::string calendar_named(const std::string& given) {
  static const std::map<std::string, std::string> others = {
      {"", "standard"}, {"gregorian", "standard"}, {"365_day", "noleap"}, {"366_day", "all_leap"}};
  const std::string name = lower_case(given);
  return others.contains(name) ? others.at(name) : name;
}

/// The days since some date, which is the same for all calendars of the real world.
std::optional<double> day_number(const std::string& calendar, int year, int month, int day) {
  constexpr std::array before_month = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334};
  if (month < 1 || month > 12) return std::nullopt;
  const int of_year = before_month.at(month - 1) + day;
  const int leap_day = month > 2 ? 1 : 0;
  if (calendar == "360_day") return (360.0 * year) + (30 * month) + day;
  if (calendar == "noleap") return (365.0 * year) + of_year;
  if (calendar == "all_leap") return (366.0 * year) + of_year + leap_day;
  if (calendar == "julian" ||
      (calendar == "standard" && std::tuple(year, month, day) < std::tuple(1582, 10, 15))) {
    constexpr double until_1970 = 719'531;
    return (365.0 * year) + std::floor((year + 3 + leap_day) / 4.0) + of_year - until_1970;
  }
  if (calendar != "standard" && calendar != "proleptic_gregorian") return std::nullopt;
  return std::chrono::sys_days(std::chrono::year(year) / month / day).time_since_epoch().count();
}

/// In seconds.
struct Clock {
  double origin, unit;
};

std::optional<Clock> clock_of(const TimeAxis& axis) {
  static const std::regex form(
      R"( *([a-z]+?)s? +since +(\d{1,4})-(\d\d?)-(\d\d?)(?:[ t]+(\d\d?)(?::(\d\d?)(?::(\d\d?(?:\.\d*)?))?)?)?)"
      R"( *(?:z|utc|gmt|([-+]?)(\d\d?):?(\d\d)?)? *)");
  static const std::map<std::string, double> units = {{"day", seconds_of_a_day},
                                                      {"d", seconds_of_a_day},
                                                      {"hour", 3600},
                                                      {"hr", 3600},
                                                      {"h", 3600},
                                                      {"minute", 60},
                                                      {"min", 60},
                                                      {"second", 1},
                                                      {"sec", 1},
                                                      {"s", 1},
                                                      {"millisecond", 1e-3},
                                                      {"microsecond", 1e-6},
                                                      {"nanosecond", 1e-9}};
  const std::string text = lower_case(axis.units.substr(0, 200));
  std::smatch parts;
  if (!std::regex_match(text, parts, form) || !units.contains(parts[1])) return std::nullopt;
  const auto number = [&](std::size_t part) { return parse_number<double>(parts[part]).value_or(0); };
  const auto whole = [&](std::size_t part) { return static_cast<int>(number(part)); };
  const std::optional<double> day = day_number(calendar_named(axis.calendar), whole(2), whole(3), whole(4));
  if (!day) return std::nullopt;
  const double zone = (parts[8] == "-" ? -1 : 1) * ((3600 * number(9)) + (60 * number(10)));
  return Clock{(*day * seconds_of_a_day) + (3600 * number(5)) + (60 * number(6)) + number(7) - zone,
               units.at(parts[1])};
}

bool is_of_the_real_world(const std::string& calendar) {
  return calendar == "standard" || calendar == "proleptic_gregorian" || calendar == "julian";
}

}  // namespace

std::optional<double> TimeAxis::seconds() const {
  const std::optional<Clock> clock = clock_of(*this);
  return clock ? std::optional(clock->unit) : std::nullopt;
}

void TimeAxis::convert_to(const TimeAxis& other) {
  const std::string own = calendar_named(calendar);
  const std::string theirs = calendar_named(other.calendar);
  if (own == theirs && units == other.units) return;
  const std::optional<Clock> from = clock_of(*this);
  const std::optional<Clock> to = clock_of(other);
  if (!from || !to || (own != theirs && !(is_of_the_real_world(own) && is_of_the_real_world(theirs)))) {
    throw Error("its times are in ", std::quoted(printable(units)), " of the calendar ", printable(own),
                ", and cannot be compared with the first file's, in ", std::quoted(printable(other.units)),
                " of ", printable(theirs), "; give all files the same units");
  }
  for (double& value : values) value = (from->origin - to->origin + (value * from->unit)) / to->unit;
  calendar = other.calendar;
  units = other.units;
}

Timeline timeline_of(const std::vector<TimeAxis>& axes) {
  const bool overlaps = std::ranges::adjacent_find(axes, [](const TimeAxis& axis, const TimeAxis& next) {
                          return next.values.front() <= axis.values.back();
                        }) != axes.end();
  // For each step, the time since the one before. It is 0 at the start of a run.
  std::vector<double> intervals;
  std::optional<double> last;
  for (const TimeAxis& axis : axes) {
    if (overlaps) last.reset();
    for (const double time : axis.values)
      intervals.push_back(time - std::exchange(last, time).value_or(time));
  }
  std::vector<double> sorted = intervals;
  std::erase(sorted, 0);
  std::ranges::sort(sorted);
  Timeline line;
  if (!sorted.empty()) line.interval = sorted[(sorted.size() - 1) / 2];
  const double usual = line.interval.value_or(1);
  for (std::size_t step = 1; step < intervals.size(); ++step) {
    // Months differ by a tenth.
    if (std::abs(intervals[step] - usual) > usual / 4) line.breaks.push_back(static_cast<std::int64_t>(step));
  }
  return line;
}

}  // namespace fulmen::detail
