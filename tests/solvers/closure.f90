! Trains the C++ model of docs/solvers.md on the sum of three numbers, and prints its largest error.
program solver
  use, intrinsic :: iso_c_binding, only: c_ptr
  use fulmen
  implicit none
  interface
    type(c_ptr) function closure() bind(c)
      import :: c_ptr
    end function
  end interface
  type(fulmen_trainer) :: trainer
  double precision :: x(3, 32), y(32)

  call trainer%create("config.yaml", model=closure())
  do while (.not. trainer%should_stop())
    call random_number(x)
    call trainer%step(x, sum(x, 1))
  end do
  call trainer%predict(x, y)
  call trainer%finish()
  print "(a, f0.6)", "ERROR ", maxval(abs(y - sum(x, 1)))
end program
