#include <iomanip>

#include <fulmen/callbacks/prediction_writer.h>
#include <fulmen/checkpoint/weights.h>

namespace fulmen {

PredictionWriter::PredictionWriter(Options options) : options_(std::move(options)) {
  if (options_.dirpath.empty() == !options_.write) {
    throw Error("PredictionWriter: set either dirpath or write");
  }
}

void PredictionWriter::on_predict_start(Context& ctx) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(options_.dirpath, ignored)) {
    if (!entry.path().filename().string().starts_with("loader")) continue;
    throw Error("PredictionWriter: ", options_.dirpath,
                " holds predictions already, which the new ones would mix with; choose another dirpath");
  }
  ctx.barrier("PredictionWriter");  // No rank writes while another looks.
}

void PredictionWriter::on_predict_batch_end(Context& ctx) {
  const Outputs rows = ctx.take_collected();
  if (options_.write) {
    options_.write(ctx, rows, ctx.batch_indices());
    return;
  }
  if (rows.contains("indices")) {
    throw Error("PredictionWriter: \"indices\" is its own key; collect under another name");
  }
  Value contents = to_value(rows);
  contents["indices"] = ctx.batch_indices();
  write_checkpoint(
      contents, options_.dirpath / detail::concat("loader", ctx.dataloader_idx(), "-batch", std::setfill('0'),
                                                  std::setw(8), ctx.batch_idx(), "-rank", std::setw(4),
                                                  ctx.rank(), ".pt"));
}

}  // namespace fulmen
