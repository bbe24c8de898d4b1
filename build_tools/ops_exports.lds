/* The ops and handlers register themselves when the library loads. Python needs one symbol. */
{
  global: TsoDescribeRules;
  local: *;
};
