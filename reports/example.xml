<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="gradparity" tests="3" failures="2" errors="0" time="0">
  <testsuite name="quickstart" tests="3" failures="2" errors="0" time="0" skipped="1">
    <properties>
      <property name="command" value="gradparity run scenarios/quickstart.json --fault missing_tp_sync --layout fsdp=4 --layout tp=4 --layout fsdp=2,tp=2 --precision bf16"/>
      <property name="versions" value="gradparity 0.1.0, compiler Clang 22.1.0, libtorch 2.14.1, back end threads, device cpu"/>
    </properties>
    <testcase classname="quickstart" name="fsdp=4 bf16" time="0">
      <skipped message="the fault missing_tp_sync cannot apply: it needs tp &gt; 1 with sp or a replicated weight among the heads"/>
    </testcase>
    <testcase classname="quickstart" name="tp=4 bf16" time="0">
      <failure type="missing_sync" message="missing_sync: 4 gradients were never summed over axis tp">FAIL  tp=4  bf16  missing_sync: 4 gradients were never summed over axis tp
  at    step 0, layers.*.attn.{q,k}_norm.weight
  note  the 4 replicas differ; their sum matches the reference (error 3.1e-2, bound 1.3e-1)
  help  a replicated weight that sees only local heads or positions needs an all-reduce (sum) over
        tp
</failure>
    </testcase>
    <testcase classname="quickstart" name="fsdp=2,tp=2 bf16" time="0">
      <failure type="missing_sync" message="missing_sync: 4 gradients were never summed over axis tp">FAIL  fsdp=2,tp=2  bf16  missing_sync: 4 gradients were never summed over axis tp
  at    step 0, layers.*.attn.{q,k}_norm.weight
  note  the 2 replicas differ; their sum matches the reference (error 2.6e-2, bound 1.3e-1)
  call  ranks 0-3: reduce_scatter(sum) of 22800 fp32 over fsdp, in backward
  help  a replicated weight that sees only local heads or positions needs an all-reduce (sum) over
        tp
</failure>
    </testcase>
  </testsuite>
</testsuites>
