#include "frontends/c/optional_parts.h"

extern "C" fulmen::detail::ParseYaml* const yaml_parser_for_fulmen = &fulmen::detail::parse_yaml;
