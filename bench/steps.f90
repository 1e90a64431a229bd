! steps CONFIG INPUTS OUTPUTS SAMPLES: the Fortran half of steps.py. For each count that it reads, it takes that many
! steps, and prints the seconds.
program steps
  use, intrinsic :: iso_fortran_env, only: int64, output_unit
  use fulmen
  implicit none
  type(fulmen_trainer) :: trainer
  character(256) :: argument
  real, allocatable :: x(:, :), y(:, :)
  real :: loss
  integer :: sizes(3), wanted, i, status
  integer(int64) :: start, now, rate

  do i = 1, 3
    call get_command_argument(i + 1, argument)
    read (argument, *) sizes(i)
  end do
  allocate (x(sizes(1), sizes(3)), y(sizes(2), sizes(3)))
  call random_number(x)
  call random_number(y)
  call get_command_argument(1, argument)
  call trainer%create(argument)
  do
    read (*, *, iostat=status) wanted
    if (status /= 0) exit
    call system_clock(start, rate)
    do i = 1, wanted
      call trainer%step(x, y, loss)
    end do
    call system_clock(now)
    print *, real(now - start)/real(rate)
    flush (output_unit)
  end do
  call trainer%finish()
end program
