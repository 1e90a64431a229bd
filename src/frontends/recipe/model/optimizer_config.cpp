#include "frontends/recipe/model/optimizer_config.h"

#include "base/core/dicts.h"
#include "base/core/text.h"
#include "frontends/config/sections.h"
#include "frontends/recipe/model/name_patterns.h"

namespace fulmen {

// NOLINTBEGIN(misc-use-anonymous-namespace): `parse` finds these by the namespace of their argument.
static std::vector<std::string> option_names(Anneal /*unused*/) {
  return {"cos", "linear"};
}
// NOLINTEND(misc-use-anonymous-namespace)

namespace detail {
namespace {

namespace optim = torch::optim;

/// An optimizer or a scheduler: its options, and how it is made from them and from `Given`.
template <class Made, class Given>
struct Recipe {
  std::string name;
  std::vector<Binding> options;
  std::function<std::shared_ptr<Made>(const Given&)> make;
};
using OptimizerRecipe = Recipe<optim::Optimizer, std::vector<optim::OptimizerParamGroup>>;
using SchedulerRecipe = Recipe<Scheduler, Context>;

template <class T, class Options, class Fields>
OptimizerRecipe optimizer_recipe(const char* name, const Options& defaults, const Fields& fields) {
  const auto options = std::make_shared<Options>(defaults);
  return {name, fields(*options),
          [options](const auto& parameters) { return std::make_shared<T>(parameters, *options); }};
}

template <class T, class Fields>
SchedulerRecipe scheduler_recipe(const char* name, const Fields& fields) {
  const auto options = std::make_shared<typename T::Options>();
  return {name, fields(*options), [options](const Context& ctx) {
            typename T::Options filled = *options;
            if constexpr (std::same_as<T, OneCycleLR>) {
              if (filled.total_steps == 0) filled.total_steps = ctx.estimated_stepping_batches();
            }
            return std::make_shared<T>(filled);
          }};
}

std::vector<OptimizerRecipe> optimizer_recipes() {
#define O(name) bind_option(#name, o.name())
#define RECIPE(T, lr, ...)                              \
  optimizer_recipe<optim::T>(#T, optim::T##Options(lr), \
                             [](auto& o) { return std::vector<Binding>{__VA_ARGS__}; })
  return {RECIPE(Adam, 1e-3, O(amsgrad), O(betas), O(eps), O(lr), O(weight_decay)),
          RECIPE(AdamW, 1e-3, O(amsgrad), O(betas), O(eps), O(lr), O(weight_decay)),
          RECIPE(SGD, 1e-3, O(dampening), O(lr), O(momentum), O(nesterov), O(weight_decay)),
          RECIPE(RMSprop, 1e-2, O(alpha), O(centered), O(eps), O(lr), O(momentum), O(weight_decay)),
          RECIPE(Adagrad, 1e-2, O(eps), O(initial_accumulator_value), O(lr), O(lr_decay), O(weight_decay)),
          RECIPE(LBFGS, 1, O(history_size), O(line_search_fn), O(lr), O(max_eval), O(max_iter),
                 O(tolerance_change), O(tolerance_grad))};
#undef RECIPE
#undef O
}

std::vector<SchedulerRecipe> scheduler_recipes() {
#define O FULMEN_OPTION
#define RECIPE(T, ...) \
  scheduler_recipe<T>(#T, [](T::Options& o) { return std::vector<Binding>{__VA_ARGS__}; })
  return {{"none", {}, [](const Context&) { return nullptr; }},
          RECIPE(CosineAnnealingLR, O(eta_min), O(t_max)),
          RECIPE(ExponentialLR, O(gamma)),
          RECIPE(LinearLR, O(end_factor), O(start_factor), O(total_iters)),
          RECIPE(MultiStepLR, O(gamma), O(milestones)),
          RECIPE(OneCycleLR, O(anneal_strategy), O(base_momentum), O(cycle_momentum), O(div_factor),
                 O(final_div_factor), O(max_lr), O(max_momentum), O(pct_start), O(total_steps)),
          RECIPE(ReduceLROnPlateau, O(cooldown), O(factor), O(min_lr), O(monitor), O(patience), O(threshold)),
          RECIPE(StepLR, O(gamma), O(step_size)),
          {"Warmup", {}, [](const Context&) {
             return std::make_shared<LambdaLR>([](std::int64_t) { return 1.0; });
           }}};
#undef RECIPE
#undef O
}

bool has_option(const std::vector<Binding>& options, const Value& key) {
  return std::ranges::count(options, lower_case(key.as_string()), &Binding::name) > 0;
}

/// The recipe that `entries` name last, or else the first, with their options. All but "none" have the
/// `common` options too. A name that replaces another drops the options that only the other had.
template <class AnyRecipe>
AnyRecipe choose(std::vector<AnyRecipe> recipes, const std::string& section, const Value::Dict& entries,
                 const std::vector<Binding>& common = {}) {
  std::vector<std::string> names;
  for (AnyRecipe& recipe : recipes) {
    names.push_back(recipe.name);
    if (recipe.name != "none") recipe.options.insert(recipe.options.end(), common.begin(), common.end());
  }
  std::optional<std::size_t> chosen;
  Value::Dict given;
  for (const auto& [key, value] : entries) {
    if (lower_case(key.as_string()) != "name") {
      given.emplace_back(key, value);
      continue;
    }
    const std::size_t next = is_null(value) ? 0 : find_name(parse_text(value), names, section + ".name=");
    std::erase_if(given, [&](const auto& entry) {
      return chosen && has_option(recipes[*chosen].options, entry.first) &&
             !has_option(recipes[next].options, entry.first);
    });
    chosen = next;
  }
  AnyRecipe recipe = std::move(recipes[chosen.value_or(0)]);
  if (recipe.name == "none") {
    if (given.empty()) return recipe;
    std::erase(names, "none");
    throw Error(section, " has options but no name; set ", section, ".name to one of ",
                join(names, names.size()));
  }
  apply_options(recipe.options, given, section + ".");
  return recipe;
}

template <class AnyRecipe>
Value shown(const AnyRecipe& recipe) {
  Value::Dict entries = {{"name", recipe.name}};
  std::ranges::copy(show_members(recipe.options).as_dict(), std::back_inserter(entries));
  return entries;
}

struct Timing {
  std::vector<Binding> options() {
    return {bind_option("frequency", schedule.frequency), bind_option("interval", schedule.interval),
            bind_option("warmup_epochs", warmup.epochs), bind_option("warmup_steps", warmup.steps)};
  }

  ScheduleOptions schedule;
  WarmupOptions warmup;
};

/// An entry of `optimizer.groups`.
struct GroupOptions {
  std::optional<double> lr;
  /// Patterns of names.
  NameList params;
  std::optional<double> weight_decay;
  FULMEN_FIELDS(lr, params, weight_decay)
};

OptimizerRecipe choose_optimizer(const Value::Dict& entries, std::vector<GroupOptions>& groups) {
  return choose(optimizer_recipes(), "optimizer", entries, {bind_option("groups", groups)});
}

/// A parameter goes to the first group that names it. The others come first, with the section's own options.
std::vector<optim::OptimizerParamGroup> grouped(const StateDict& parameters, const Value::Dict& entries,
                                                const std::vector<GroupOptions>& groups) {
  std::vector<optim::OptimizerParamGroup> all;
  std::set<const void*> taken;
  const auto is_taken = [&](const at::Tensor& parameter) {
    return taken.contains(parameter.unsafeGetTensorImpl());
  };
  for (const GroupOptions& group : groups) {
    std::vector<at::Tensor> own;
    for (const at::Tensor& parameter :
         parameters_matching(parameters, group.params.names, "optimizer.groups")) {
      if (taken.insert(parameter.unsafeGetTensorImpl()).second) own.push_back(parameter);
    }
    if (own.empty())
      throw Error(
          "a group of optimizer.groups has no parameter of its own; give it params that no earlier group "
          "has");
    Value::Dict changed = entries;
    if (group.lr) changed.emplace_back("lr", number_text(*group.lr));
    if (group.weight_decay) changed.emplace_back("weight_decay", number_text(*group.weight_decay));
    std::vector<GroupOptions> unused;
    all.emplace_back(
        own, choose_optimizer(changed, unused).make({optim::OptimizerParamGroup(own)})->defaults().clone());
  }
  std::vector<at::Tensor> rest = parameters.values();
  std::erase_if(rest, is_taken);
  std::vector<optim::OptimizerParamGroup> ordered;
  if (!rest.empty() || all.empty()) ordered.emplace_back(rest);
  for (const optim::OptimizerParamGroup& group : all) ordered.push_back(group);
  return ordered;
}

std::function<void(const Value&)> append_to(Value::Dict& entries) {
  return [&entries](const Value& given) { std::ranges::copy(parse_map(given), std::back_inserter(entries)); };
}

}  // namespace

Binding OptimizerConfig::bind_optimizer() {
  return {.name = "optimizer", .get = [this] { return optimizer_options(); }, .set = append_to(optimizer_)};
}

Binding OptimizerConfig::bind_scheduler() {
  return {.name = "scheduler", .get = [this] { return scheduler_options(); }, .set = append_to(scheduler_)};
}

Value OptimizerConfig::optimizer_options() const {
  std::vector<GroupOptions> groups;
  const Value options = shown(choose_optimizer(optimizer_, groups));
  return groups.empty() ? without(options, {"groups"}) : options;
}

Value OptimizerConfig::scheduler_options() const {
  Timing timing;
  return shown(choose(scheduler_recipes(), "scheduler", scheduler_, timing.options()));
}

Optimizers OptimizerConfig::make(const StateDict& parameters, const Context& ctx) const {
  std::vector<GroupOptions> groups;
  const OptimizerRecipe recipe = choose_optimizer(optimizer_, groups);
  if (!groups.empty() && recipe.name == "LBFGS")
    throw Error("LBFGS takes no optimizer.groups; leave them out");
  if (scheduler_options().at("name") == "OneCycleLR" &&
      std::ranges::any_of(groups, [](const GroupOptions& group) { return group.lr.has_value(); }))
    throw Error(
        "OneCycleLR would replace the lr in optimizer.groups; leave that out, or choose another scheduler");
  const std::vector<optim::OptimizerParamGroup> given = grouped(parameters, optimizer_, groups);
  const auto optimizer = recipe.make(given);
  // LibTorch takes a group's option for unset if it has its default value, as a weight_decay of 0 has.
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].has_options()) optimizer->param_groups()[i].set_options(given[i].options().clone());
  }
  Timing timing;
  auto scheduler = choose(scheduler_recipes(), "scheduler", scheduler_, timing.options()).make(ctx);
  if (!scheduler) return optimizer;
  if (timing.warmup.epochs != 0 || timing.warmup.steps != 0) {
    scheduler = std::make_shared<Warmup>(timing.warmup, scheduler);
  }
  return {optimizer, scheduler, timing.schedule};
}

}  // namespace detail
}  // namespace fulmen
