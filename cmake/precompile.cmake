# Parses Fulmen's and LibTorch's headers once for `target`, and not again at each change to one of its files.
function(fulmen_precompile_headers target)
  target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<fulmen/fulmen.h$<ANGLE-R>>")
endfunction()
