#include "data/loaders/tokens.h"
#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {

Samples read_token_data(const DataRequest& request, DataSchema& schema) {
  constexpr std::array types = {at::kByte, at::kUInt16, at::kUInt32};
  const TokenSection& tokens = request.options.tokens;
  if (!tokens.length)
    throw Error("the data ", request.path, " is tokens; set data.tokens.length to those in a window");
  const TokenWindows windows(
      {request.path},
      {.dtype =
           tokens.dtype ? std::optional(types.at(static_cast<std::size_t>(*tokens.dtype))) : std::nullopt,
       .header_bytes = tokens.header_bytes,
       .length = *tokens.length,
       .stride = tokens.stride,
       .vocab_size = tokens.vocab_size});
  if (request.model.options().mlp) throw Error("model.mlp takes no tokens; export a model that embeds them");
  const bool shifts_itself =
      request.target_is_input(1) &&
      request.model.shifts_labels(std::max<std::int64_t>(request.options.batch_size, 1), *tokens.length);
  if (shifts_itself) rank_zero_info("the model shifts its labels, so they are the window of tokens itself");
  const auto get = [windows, shifts_itself, has_target = request.needs_target(1)](std::int64_t index) {
    const torch::data::Example<> window = windows(index);
    ArrayBatch sample{{window.data}, {}};
    if (has_target) sample.targets = {shifts_itself ? window.data : window.target};
    return sample;
  };
  return {[size = windows.size(), get, overlap = schema.is_from_version_1 ? 0 : windows.reach()](
              const LoaderOptions& options, bool) {
    return with_overlap(dataset_loader(size, get, options), overlap);
  }};
}

}  // namespace fulmen::detail
