/* Keeps the static CUDA runtime private. */
{
  global: extern "C++" { tso::cuda::*; };
  local: *;
};
