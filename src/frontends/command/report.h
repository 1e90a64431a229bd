#pragma once

#include "frontends/command/run_list.h"

namespace fulmen::detail {

/// report.html, with its style, its script and the runs' data in it.
std::string report_page(const std::vector<ListedRun>& runs, const std::string& title);

}  // namespace fulmen::detail
