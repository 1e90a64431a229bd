! An OpenMP loop over columns, through a model that gives 2 x + 1, and a step by forward and backward.
program columns
  use, intrinsic :: iso_c_binding, only: c_null_ptr
  use, intrinsic :: iso_fortran_env
  use fulmen
  implicit none
  integer, parameter :: count = 2000
  type(fulmen_trainer) :: trainer
  real(real64), target :: x(3, 4, count), y(3, 4, count), dx(3, 4, count), matrix(3, 4, 3, 4, 1), wrong(5, 1)
  integer :: i, stat, refused(count)

  x = reshape([(mod(i, 1001), i=1, size(x))], shape(x))
  call trainer%create("line.yaml")
  !$omp parallel do schedule(dynamic) private(wrong)
  do i = 1, count
    call trainer%predict(x(:, :, i:i), y(:, :, i:i))
    if (mod(i, 10) == 0) call trainer%input_gradient(x(:, :, i:i), y(:, :, i:i), dx(:, :, i:i))
    call trainer%predict(x(:, :, i:i), wrong, stat=refused(i))
  end do
  if (any(y /= 2*x + 1) .or. any(dx(:, :, 10::10) /= 2*y(:, :, 10::10))) error stop "the columns"
  if (any(refused /= fulmen_refused)) error stop "the refusals"

  call trainer%jacobian(x(:, :, :1), matrix)
  if (sum(abs(matrix)) /= 24 .or. matrix(2, 3, 2, 3, 1) /= 2) error stop "the Jacobian"
  call trainer%jacobian([fulmen_array(x(:, :, :1))], [fulmen_array(matrix)], output=2, stat=stat)
  if (stat /= fulmen_refused .or. index(fulmen_last_error(), "output_1") == 0) error stop "another output"
  call trainer%set_stream(c_null_ptr, stat)
  if (stat /= fulmen_refused .or. index(fulmen_last_error(), "runs on cpu") == 0) error stop "a stream"
  call trainer%predict([fulmen_on_device(fulmen_array(x))], [fulmen_array(y)], stat)
  if (stat /= fulmen_refused .or. index(fulmen_last_error(), "on the device") == 0) error stop "the device"

  y = 0
  call trainer%forward(x, y)
  call trainer%backward(y)
  if (any(y /= 2*x + 1) .or. trainer%global_step() /= 1) error stop "the pair"
  call trainer%finish()
  print "(a)", "all is well"
end program
