// What a `FileModel` takes from its data: the sizes of an `Mlp`, and the scales of `model.standardize`.
#include "base/core/text.h"
#include "frontends/recipe/model/file_model.h"

namespace fulmen::detail {
namespace {

const at::Tensor& only_one(const std::vector<at::Tensor>& targets) {
  if (targets.size() == 1) return targets.front();
  throw Error("model.mlp has one output, and there are ", targets.size(),
              " targets; put them into one array");
}

bool has_nan(const c::Batch& batch) {
  const auto holds = [](const at::Tensor& tensor) { return tensor.isnan().any().item<bool>(); };
  return std::ranges::any_of(batch.inputs, holds) || std::ranges::any_of(batch.targets, holds);
}

std::vector<std::int64_t> shape_of_a_row(const at::Tensor& rows) {
  return rows.dim() > 1 ? rows.sizes().slice(1).vec() : std::vector<std::int64_t>{1};
}

bool has_class_numbers(const at::Tensor& target, std::optional<Loss> loss) {
  return loss == Loss::cross_entropy && target.numel() == target.size(0);
}

/// The shape of the output that one sample's target asks for.
std::vector<std::int64_t> output_for(const Loader<c::Batch>& training, Loss loss, std::int64_t classes) {
  for (const c::Batch& batch : training.epoch()) {
    const at::Tensor& target = only_one(batch.targets);
    if (!has_class_numbers(target, loss)) return shape_of_a_row(target);
    classes = std::max(classes, target.max().item<std::int64_t>() + 1);
  }
  return {std::max<std::int64_t>(classes, 2)};
}

/// What a rank has found in its first batch.
struct Survey {
  /// The types and shapes of one sample, which must be every rank's.
  std::string form;
  std::optional<Mlp::Shape> mlp;
  StandardizationMeter meter;
  FULMEN_FIELDS(form, mlp, meter)
};

std::string form_of(const c::Batch& batch) {
  std::vector<std::string> shapes;
  for (const auto* tensors : {&batch.inputs, &batch.targets}) {
    for (const at::Tensor& tensor : *tensors) shapes.push_back(concat(shape_of_a_row(tensor).front()));
  }
  return join(shapes);
}

}  // namespace

bool FileModel::awaits_data() const {
  return (!net_ && options_.mlp) || (options_.standardize.value_or(false) && !schema_.scales);
}

void FileModel::take_windows(Rollout rollout) {
  if (options_.loss && is_of_classes(*options_.loss))
    throw Error("model.loss is ", show(options_.loss), ", and a series has no classes; choose mse or l1");
  if (options_.loss == Loss::output && rollout.steps > 1)
    throw Error("a model that returns its loss cannot be rolled out; set model.loss to mse or l1");
  rollout.model_fills_gaps = description().find("series") != nullptr;
  rollout_ = std::move(rollout);
}

Mlp::Shape FileModel::mlp_for(const Batch& batch, std::vector<std::int64_t> output) const {
  Mlp::expect_rows(batch.inputs);
  Mlp::Shape shape{.activation = options_.activation.value_or(Activation::relu),
                   .hidden = options_.mlp.value(),
                   .output = std::move(output)};
  for (const at::Tensor& input : std::span(batch.inputs).first(rollout_ ? 1 : batch.inputs.size()))
    shape.input_shapes.push_back(input.sizes().slice(1).vec());
  if (rollout_) shape.output.front() /= rollout_->steps;
  return shape;
}

void FileModel::measure(const Batch& batch, StandardizationMeter& meter, bool has_prepared_inputs) const {
  // An input that a file takes as whole numbers has ids, or the like.
  const std::vector<ExportedModule::Input> wanted = inputs();
  std::vector<bool> is_scaled(batch.inputs.size(), !has_prepared_inputs);
  for (std::size_t i = 0; i < std::min(wanted.size(), is_scaled.size()) && !options_.mlp; ++i)
    is_scaled[i] =
        is_scaled[i] && c10::isFloatingType(wanted[i].type.value_or(batch.inputs[i].scalar_type()));
  meter.add(batch, is_scaled, options_.loss == Loss::mse || options_.loss == Loss::l1);
}

void FileModel::take_scales(Standardization scales) {
  if (!inherited_scales_.empty()) scales.inputs = inherited_scales_;
  schema_.scales = rollout_ ? rollout_->for_windows(std::move(scales)) : std::move(scales);
}

void FileModel::fit_to(const Loader<Batch>& training, std::int64_t classes, bool has_prepared_inputs) {
  const Loss loss = chosen_loss();
  if (!net_ && options_.mlp) {
    const Batch first = *training.epoch().begin();
    adopt(std::make_shared<Mlp>(schema_.mlp.emplace(mlp_for(first, output_for(training, loss, classes)))));
  }
  if (!awaits_data()) return;
  StandardizationMeter meter;
  for (const Batch& batch : training.epoch())
    measure(rollout_ ? rollout_->single_steps_of(batch) : batch, meter, has_prepared_inputs);
  take_scales(meter.result());
}

void FileModel::fit_to_first(const std::optional<Batch>& own, const std::vector<at::Tensor>& outputs,
                             Collectives& ranks) {
  std::optional<Survey> survey;
  if (own) {
    survey = {.form = form_of(*own), .mlp = {}, .meter = {}};
    // What the step will refuse must not settle anything. A file may mask a NaN.
    if ((!net_ || try_out(*own)) && has_nan(*own))
      throw Error("an input or a target has a NaN, which would spoil the weights; leave those samples out");
    if (!net_) {
      const at::Tensor& target = only_one(outputs.empty() ? own->targets : outputs);
      Mlp::expect_rows({own->inputs.front(), target});
      const bool has_classes = outputs.empty() && has_class_numbers(target, chosen_loss());
      if (has_classes && options_.class_weights.empty()) {
        throw Error(
            "one step does not show how many classes model.mlp needs; give model.class_weights a number for "
            "each, such as [1, 1, 1]");
      }
      survey->mlp = mlp_for(
          *own, has_classes ? std::vector{std::ssize(options_.class_weights)} : shape_of_a_row(target));
      survey->form +=
          concat(" for ", survey->mlp->inputs(), " inputs and ", join(survey->mlp->output), " outputs");
    }
    measure(*own, survey->meter);
  }

  std::optional<Survey> all;
  for (const std::optional<Survey>& theirs : ranks.all_gather(survey)) {
    if (!theirs) continue;
    if (all && all->form != theirs->form) {
      throw Error("one rank's arrays have the widths ", all->form, ", and another's ", theirs->form,
                  "; give every rank samples of one shape");
    }
    all ? all->meter.add(theirs->meter) : void(all = theirs);
  }
  if (!all)
    throw Error(
        "no rank has a sample, and the model takes its sizes and scales from the first step; give it some");
  if (all->mlp) {
    adopt(std::make_shared<Mlp>(*all->mlp));
    schema_.mlp = all->mlp;
  }
  if (!awaits_data()) return;
  take_scales(all->meter.result());
  std::int64_t constants = 0;
  for (const auto* meters : {&all->meter.inputs, &all->meter.targets}) {
    for (const ScaleMeter& meter : *meters) constants += meter.constant_channels();
  }
  if (constants == 0) return;
  rank_zero_warn(
      concat("model.standardize cannot scale ", constants,
             " of the columns, as they are constant in the first step; begin with samples that vary"));
}

}  // namespace fulmen::detail
