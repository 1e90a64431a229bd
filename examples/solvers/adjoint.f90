! Each rank has a ring along which heat flows by a law that the solver lacks. A network stands in for the flux, and
! never sees the true one: it learns from the temperatures some time steps later, through the solver's adjoint.
! It needs no Python. Kill it at any time and start it again: it ends with the same numbers.
program adjoint
  use, intrinsic :: iso_fortran_env, only: int64, real64
  use fulmen
  use mpi
  implicit none
  integer, parameter :: cells = 64, leaps = 4
  !> The network's flux is in units that make it about 1.
  real(real64), parameter :: unit = 0.05_real64
  type(fulmen_trainer) :: trainer
  !> For each face between two cells, at each time step: what the network gets, and the loss's gradient for its flux.
  real(real64) :: faces(2, cells, leaps), of_flux(cells, leaps)
  real(real64) :: start(cells), guess(cells), observed(cells), flux(cells*leaps), squares(2)
  integer :: me, ranks, error

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, me, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  call trainer%create("adjoint.yaml", comm=MPI_COMM_WORLD)
  ! A new network takes its sizes and its scales from these arrays.
  call trainer%forward(faces_of(heated(0_int64)), flux(:cells))

  do while (.not. trainer%should_stop())
    start = heated(trainer%global_step())
    observed = observe(start)
    guess = solve(start)
    if (mod(trainer%global_step(), 100_int64) == 0) call trainer%log("loss", sum((guess - observed)**2)/cells)
    call sweep_back(2*(guess - observed)/(cells*ranks))
    ! One step of the optimizer, for all the time steps together.
    call trainer%forward(reshape(faces, [2, cells*leaps]), flux)
    call trainer%backward(reshape(of_flux, [cells*leaps]))
  end do

  start = heated(-100_int64)
  observed = observe(start)
  guess = solve(start)
  squares = [sum((guess - observed)**2), sum((start - observed)**2)]
  call MPI_Allreduce(MPI_IN_PLACE, squares, 2, MPI_REAL8, MPI_SUM, MPI_COMM_WORLD, error)
  if (me == 0) print "(a, es24.16)", "surrogate has the relative error", sqrt(squares(1)/squares(2))
  call trainer%finish()
  call MPI_Finalize(error)

contains

  !> Rough temperatures that depend on the step and the rank alone.
  function heated(step) result(u)
    integer(int64), intent(in) :: step
    real(real64) :: u(cells)
    integer :: k
    u = [(sin(0.37_real64*(k + (me + ranks*step)*cells)**2), k=1, cells)]
  end function

  !> The temperature at each face, and its jump there.
  function faces_of(u) result(samples)
    real(real64), intent(in) :: u(cells)
    real(real64) :: samples(2, cells)
    samples(1, :) = (cshift(u, 1) + u)/2
    samples(2, :) = cshift(u, 1) - u
  end function

  !> What a measurement would give.
  function observe(initial) result(u)
    real(real64), intent(in) :: initial(cells)
    real(real64) :: u(cells), at(2, cells), true_flux(cells)
    integer :: k
    u = initial
    do k = 1, leaps
      at = faces_of(u)
      true_flux = (0.03_real64 + 0.15_real64*at(1, :)**2)*at(2, :)
      u = u + true_flux - cshift(true_flux, -1)
    end do
  end function

  !> It leaves the network's inputs in `faces`.
  function solve(initial) result(u)
    real(real64), intent(in) :: initial(cells)
    real(real64) :: u(cells), learnt(cells)
    integer :: k
    u = initial
    do k = 1, leaps
      faces(:, :, k) = faces_of(u)
      call trainer%predict(faces(:, :, k), learnt)
      u = u + unit*(learnt - cshift(learnt, -1))
    end do
  end function

  !> The adjoint of `solve`. From the loss's gradient for the last temperatures, it fills `of_flux`.
  subroutine sweep_back(of_last)
    real(real64), intent(in) :: of_last(cells)
    real(real64) :: of_u(cells), of_faces(2, cells)
    integer :: k
    of_u = of_last
    do k = leaps, 1, -1
      of_flux(:, k) = unit*(of_u - cshift(of_u, 1))
      call trainer%input_gradient(faces(:, :, k), of_flux(:, k), of_faces)
      of_u = of_u + of_faces(1, :)/2 - of_faces(2, :) + cshift(of_faces(1, :)/2 + of_faces(2, :), -1)
    end do
  end subroutine
end program
