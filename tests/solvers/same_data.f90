! Ranks of even and of odd number train apart. Each group trains the config's model and one from C++ side by side,
! and saves fortran-PARITY.ckpt and own-PARITY.ckpt.
program same_data
  use, intrinsic :: iso_c_binding, only: c_ptr
  use fulmen
  use mpi_f08
  implicit none
  interface
    type(c_ptr) function own_model() bind(c)
      import
    end function
  end interface
  type(fulmen_trainer) :: trainer, own
  type(MPI_Comm) :: group
  real, allocatable :: waves(:, :)
  integer :: me, round, i, j

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, me)
  call MPI_Comm_split(MPI_COMM_WORLD, mod(me, 2), me, group)
  call trainer%create("config.yaml", comm=group)
  call own%create("own.yaml", comm=group%MPI_VAL, model=own_model())
  allocate (waves(0:7, 0:5 + me/2))
  do round = 0, 19
    forall (i=0:7, j=0:5 + me/2) waves(i, j) = (mod(7*i + 13*j + 5*round, 17) - 8)/8.
    call trainer%step(waves(0:3, :), waves)
    call own%step(waves(0:3, :), waves)
  end do
  call trainer%save("fortran-"//achar(48 + mod(me, 2))//".ckpt")
  call own%save("own-"//achar(48 + mod(me, 2))//".ckpt")
  call trainer%finish()
  call own%finish()
  call MPI_Finalize()
end program
