#include "data/loaders/tokens.h"
#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {

MakeLoader read_token_data(const DataRequest& request) {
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
  const bool shifts_itself = request.model.shifts_labels;
  if (shifts_itself) rank_zero_info("the model shifts its labels, so they are the window of tokens itself");
  const auto get = [windows, request, shifts_itself](std::int64_t index) {
    const torch::data::Example<> window = windows(index);
    return request.batch_of({window.data}, shifts_itself ? window.data : window.target);
  };
  return [size = windows.size(), get](const LoaderOptions& options, bool) {
    return dataset_loader(size, get, options);
  };
}

}  // namespace fulmen::detail
