# cmake -DFILE=... -DOUTPUT=... -P embed.cmake: writes a file's bytes as the elements of an array in C++.
file(READ ${FILE} bytes HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes ${bytes})
file(WRITE ${OUTPUT} "${bytes}\n")
