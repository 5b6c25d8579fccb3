func.func @main(%in0: tensor<2x3xi64>, %in1: tensor<3x4xi64>) -> (tensor<2x4xi64>) {
  %v0 = "stablehlo.transpose"(%in1) {permutation = array<i64: 1, 0>} : (tensor<3x4xi64>) -> (tensor<4x3xi64>)
  %v1 = "stablehlo.reshape"(%in0) : (tensor<2x3xi64>) -> (tensor<2x1x3xi64>)
  %v2 = "stablehlo.reshape"(%v0) : (tensor<4x3xi64>) -> (tensor<1x4x3xi64>)
  %v3 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64: 0, 1, 2>} : (tensor<2x1x3xi64>) -> (tensor<2x4x3xi64>)
  %v4 = "stablehlo.broadcast_in_dim"(%v2) {broadcast_dimensions = array<i64: 0, 1, 2>} : (tensor<1x4x3xi64>) -> (tensor<2x4x3xi64>)
  %v5 = "stablehlo.multiply"(%v3, %v4) : (tensor<2x4x3xi64>, tensor<2x4x3xi64>) -> (tensor<2x4x3xi64>)
  %v6 = "stablehlo.constant"() {value = dense<0> : tensor<i64>} : () -> (tensor<i64>)
  %v7 = "stablehlo.reduce"(%v5, %v6) ({
  ^bb0(%v8: tensor<i64>, %v9: tensor<i64>):
  %v10 = "stablehlo.add"(%v8, %v9) : (tensor<i64>, tensor<i64>) -> (tensor<i64>)
  "stablehlo.return"(%v10) : (tensor<i64>) -> ()
  }) {dimensions = array<i64: 2>} : (tensor<2x4x3xi64>, tensor<i64>) -> (tensor<2x4xi64>)
  return %v7 : tensor<2x4xi64>
}
