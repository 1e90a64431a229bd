// How a `FileModel` comes to be, from a file or from a checkpoint. The files beside this one have what it
// takes from the data, its steps, its predictions and its export.
#include "frontends/recipe/model/file_model.h"

#include "base/core/checkpoint.h"
#include "base/core/files.h"
#include "base/core/fingerprint.h"
#include "base/core/text.h"
#include "compute/exported/archive.h"
#include "frontends/recipe/model/name_patterns.h"
#include "frontends/recipe/model/settings.h"

namespace fulmen::detail {
namespace {

std::shared_ptr<ExportedModule> load_model(const FileModel::Options& options) {
  if (reading(options.file, [&] { return model_format(options.file); }) != ModelFormat::torchscript) {
    const ExportedOptions loading{.derive_evaluation = options.derive_evaluation,
                                  .evaluation_file = options.evaluation_file,
                                  .recompute = options.recompute};
    return std::make_shared<ProgramModule>(options.file, loading,
                                           /*counts_losses=*/options.loss == Loss::output);
  }
  if (!options.torchscript) {
    throw Error("the model ", options.file,
                " is TorchScript, which holds code; if you trust it, set --model.torchscript");
  }
  if (!options.evaluation_file.empty()) throw Error("model.evaluation_file is for .pt2 files; leave it out");
  if (!options.recompute.empty()) throw Error("model.recompute is for .pt2 files; leave it out");
  return load_torchscript(options.file);
}

void expect_sound(const ModelOptions& options) {
  if (options.mlp && !options.file.empty())
    throw Error("both model.file and model.mlp are set; leave one out");
  if (options.activation && !options.file.empty())
    throw Error("model.activation is for model.mlp; leave it out");
  if (options.mlp && options.loss == Loss::output)
    throw Error("model.mlp returns no loss; choose another model.loss");
  const OptionCheck check("model");
  check.within_unit("label_smoothing", options.label_smoothing.value_or(0));
  for (const double weight : options.class_weights) check.above_zero("a number of class_weights", weight);
  if (!options.loss) return;
  expect_metrics_for(*options.loss, options.metrics);
  if (!is_of_classes(*options.loss) && (options.label_smoothing > 0 || !options.class_weights.empty()))
    throw Error(
        "model.class_weights and model.label_smoothing need model.loss to be cross_entropy or "
        "bce_with_logits; leave them out");
}

}  // namespace

FileModel::FileModel(Options options, const OptimizerConfig& optimization, Use use)
    : options_(std::move(options)),
      optimization_(optimization),
      use_(use),
      modes_(2, {OwnLoss({.output = options_.loss_output, .weight = options_.loss_weight})}) {
  expect_sound(options_);
  strict_loading = options_.strict_loading;
  if (!options_.file.empty()) adopt(load_model(options_));
  fill_in(options_.loss, parse<std::optional<Loss>>(lookup(description(), "loss")));
  schema_.file_preprocesses = lookup(description(), "preprocesses") == Value(true);
  if (schema_.file_preprocesses && options_.standardize == true)
    throw Error("the model ", options_.file,
                " has its preprocessing in its graph; leave model.standardize out");
  // A machine that only evaluates a checkpoint need not have them.
  if (std::error_code ignored; std::filesystem::exists(options_.weights, ignored)) inherit_schema();

  record_options();
}

void FileModel::record_options() {
  Value given = Value::Dict();
  if (!options_.file.empty() && options_.loss) given["file"] = options_.file.string();
  if (options_.loss) given["loss"] = show(options_.loss);
  const Value all = show(options_);
  const Value defaults = show(Options());
  for (const char* name :
       {"activation", "class_weights", "freeze", "label_smoothing", "mlp", "standardize", "weights"}) {
    if (all.at(name) != defaults.at(name)) given[name] = all.at(name);
  }
  save_hyperparameters(given);
}

void FileModel::adopt(std::shared_ptr<ExportedModule> net) {
  net_ = std::move(net);
  program_ = dynamic_cast<ProgramModule*>(net_.get());
  leader_ = leading_tensor(*net_);
  static_cast<BufferRules&>(*this) = buffer_rules_of(*net_);
  // Registering the net itself would put its name before every key.
  for (const auto& own : net_->named_parameters(false))
    register_parameter(own.key(), *own, own->requires_grad());
  for (const auto& own : net_->named_buffers(false)) register_buffer(own.key(), *own);
  for (const auto& child : net_->named_children()) register_module(child.key(), *child);
  net_->train(!options_.stay_in_eval);
}

void FileModel::to(torch::Device device, bool non_blocking) {
  if (net_) net_->to(device, non_blocking);  // It has all the tensors, and is no submodule.
}

void FileModel::inherit_schema() {
  if (extension_of(options_.weights) != ".ckpt") return;
  schemas_of_weights_ = Checkpoint::from_dict(read_checkpoint(options_.weights)).schemas;
  const Value& own = lookup(schemas_of_weights_, "model");
  if (own.is_none()) return;
  const auto theirs = from_value<ModelSchema>(own);
  expect_same_preprocessing(theirs);
  if (strict_loading) {
    take_schema(theirs);
    return;
  }
  // A new head has new targets, and so a new size and new scales.
  fill_in(options_.loss, theirs.loss);
  if (theirs.mlp && options_.file.empty()) {
    fill_in(options_.mlp, std::optional(theirs.mlp->hidden));
    fill_in(options_.activation, std::optional(theirs.mlp->activation));
  }
  if (!theirs.scales) return;
  take_settled("model.standardize", options_.standardize, std::optional(true));
  inherited_scales_ = theirs.scales->inputs;
}

Value FileModel::schema_of_weights(const std::string& key) const {
  return lookup(schemas_of_weights_, key);
}

void FileModel::load_schema(const Value& schema) {
  has_checkpoint_ = true;
  const ModelSchema saved = schema.is_none() ? ModelSchema() : from_value<ModelSchema>(schema);
  if (!schema.is_none()) expect_same_preprocessing(saved);
  take_schema(saved);
  if (!saved.freeze.empty()) fill_in(options_.freeze, std::optional(NameList{saved.freeze}));
  if (options_.loss != saved.loss) return;
  fill_in(options_.class_weights, saved.class_weights);
  fill_in(options_.label_smoothing, saved.label_smoothing);
  fill_in(options_.metrics, saved.metrics);
}

void FileModel::expect_same_preprocessing(const ModelSchema& saved) const {
  if (saved.file_preprocesses == schema_.file_preprocesses) return;
  throw Error(
      "the checkpoint is of a model ", saved.file_preprocesses ? "with" : "without",
      " preprocessing in its graph, unlike model.file; give the model that its run had, or no checkpoint");
}

void FileModel::take_schema(const ModelSchema& saved) {
  take_settled("model.standardize", options_.standardize, std::optional(saved.scales.has_value()));
  schema_.scales = saved.scales;
  fill_in(options_.loss, saved.loss);
  // The outputs of a classifier mean something else than any others.
  const bool classifies =
      saved.loss && options_.loss && (is_of_classes(*saved.loss) || is_of_classes(*options_.loss));
  if (classifies && strict_loading && options_.loss != Loss::output && saved.loss != Loss::output)
    take_settled("model.loss", options_.loss, saved.loss);
  if (!saved.mlp || !options_.file.empty() || (!strict_loading && options_.mlp)) return;
  take_settled("model.mlp", options_.mlp, std::optional(saved.mlp->hidden));
  take_settled("model.activation", options_.activation, std::optional(saved.mlp->activation));
  schema_.mlp = saved.mlp;
  if (!net_) adopt(std::make_shared<Mlp>(*saved.mlp));
}

std::vector<ExportedModule::Input> FileModel::inputs() const {
  if (program_ != nullptr) return program_->exact_inputs();
  return net_ ? net_->inputs() : std::vector<ExportedModule::Input>{{"x"}};
}

Loss FileModel::chosen_loss() const {
  if (!options_.loss)
    throw Error("there is no loss; set --model.loss to one of ", join(option_names(Loss())));
  return *options_.loss;
}

void FileModel::train(bool on) {
  Module::train(on);
  if (net_) net_->train(on && !options_.stay_in_eval);
}

Value FileModel::optimization_options() const {
  // The loggers get these, and a resume warns if they have changed. So one that is not set is left out.
  Value scheduler = optimization_.scheduler_options();
  if (lookup(scheduler, "warmup_epochs") == Value(0)) scheduler = without(scheduler, {"warmup_epochs"});
  return Value::Dict{{"optimizer", optimization_.optimizer_options()}, {"scheduler", scheduler}};
}

Value FileModel::run_identity() const {
  const bool knows_optimizer = use_ != Use::evaluation || !optimization_.is_left_out();
  Value facts = Value::Dict{
      {"hyperparameters", knows_optimizer ? optimization_options() : Value::Dict()},
      {"validation", Value::Dict{{"loss", concat(show(options_.loss), to_value(options_.class_weights),
                                                 options_.label_smoothing.value_or(0))}}}};
  if (use_ != Use::evaluation) {  // What one run has set and another has not is a difference too.
    facts["recipe"] =
        Value::Dict{{"options", concat(without(hyperparameters(), {"batch_size", "file", "loss"}))},
                    {"groups", concat(lookup(optimization_.optimizer_options(), "groups"))}};
  }
  if (options_.mlp) facts["model"]["mlp"] = show(options_.mlp);
  if (options_.file.empty()) return facts;
  facts["initial_weights"] = options_.weights.empty()
                                 ? Value(fingerprint_of_tensors(to_value(net_->parameters())))
                                 : Value(concat(options_.weights));
  facts["model"]["graph"] = net_->graph_summary();
  facts["hyperparameters"]["file"] = to_value(proximate_path(options_.file));
  if (program_ != nullptr) facts["dropout"] = to_value(program_->dropouts());
  return facts;
}

void FileModel::setup(Context& ctx) {
  if (!net_)
    throw Error(
        "there is no model; set --model.file to a .pt2 file, or --model.mlp to hidden widths such as "
        "[64,64]");
  expect_sound(options_);
  schema_.loss = options_.loss;
  schema_.class_weights = options_.class_weights;
  schema_.freeze = options_.freeze.value_or(NameList()).names;
  schema_.label_smoothing = options_.label_smoothing;
  schema_.metrics = options_.metrics;
  if (std::error_code ignored;
      !options_.weights.empty() && (!has_checkpoint_ || std::filesystem::exists(options_.weights, ignored))) {
    const LoadReport report = load_weights(*this, options_.weights, {.strict = strict_loading});
    if (!report.missing.empty() || !report.misshapen.empty())
      rank_zero_info(concat("these weights are not from ", options_.weights, ": ", join(report.missing),
                            report.missing.empty() ? "" : " ", join(report.misshapen)));
  }
  for (const at::Tensor& parameter : parameters_matching(named_parameters(), schema_.freeze, "model.freeze"))
    parameter.requires_grad_(false);
  if (ctx.stage() != Stage::fit) return;
  record_options();
  save_hyperparameters(optimization_options());
}

void FileModel::on_load_checkpoint(Context& ctx) {
  has_older_defaults_ = Checkpoint::from_dict(ctx.checkpoint()).older_defaults;
  if (!has_older_defaults_) return;
  if (program_ != nullptr) program_->derives_evaluation = true;
  modes_.assign(2, {OwnLoss({.output = options_.loss_output.empty() ? "0" : options_.loss_output,
                             .weight = options_.loss_weight.value_or(LossWeight::samples)})});
}

Optimizers FileModel::configure_optimizers(Context& ctx) {
  return optimization_.make(named_parameters(), ctx);
}

}  // namespace fulmen::detail
