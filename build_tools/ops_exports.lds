/* The ops register themselves when the library loads, so nothing needs a symbol of it. */
{
  local: *;
};
