# The same without CMake. PKG_CONFIG_PATH must have the lib/pkgconfig of an installed Fulmen.
all: adjoint heat pendulum

fulmen.o: $(shell pkg-config --variable=fortran_source fulmen)
	mpifort -O2 -DFULMEN_MPI -c $<

adjoint heat: %: %.f90 fulmen.o
	mpifort -O2 $^ $(shell pkg-config --libs fulmen) -o $@

pendulum: pendulum.c
	$(CC) $(CFLAGS) $< $(shell pkg-config --cflags --libs fulmen) -lm -o $@
