func.func @main(%in0: tensor<32xf32>, %in1: tensor<2xf32>) -> (tensor<2xi64>) {
  %v0 = "stablehlo.reshape"(%in1) : (tensor<2xf32>) -> (tensor<1x2xf32>)
  %v1 = "stablehlo.reshape"(%in0) : (tensor<32xf32>) -> (tensor<32x1xf32>)
  %v2 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64: 0, 1>} : (tensor<32x1xf32>) -> (tensor<32x2xf32>)
  %v3 = "stablehlo.broadcast_in_dim"(%v0) {broadcast_dimensions = array<i64: 0, 1>} : (tensor<1x2xf32>) -> (tensor<32x2xf32>)
  %v4 = "stablehlo.compare"(%v2, %v3) {comparison_direction = #stablehlo<comparison_direction GE>} : (tensor<32x2xf32>, tensor<32x2xf32>) -> (tensor<32x2xi1>)
  %v5 = "stablehlo.iota"() {iota_dimension = 0 : i64} : () -> (tensor<32x2xi32>)
  %v6 = "stablehlo.constant"() {value = dense<32> : tensor<i32>} : () -> (tensor<i32>)
  %v7 = "stablehlo.broadcast_in_dim"(%v6) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<32x2xi32>)
  %v8 = "stablehlo.select"(%v4, %v5, %v7) : (tensor<32x2xi1>, tensor<32x2xi32>, tensor<32x2xi32>) -> (tensor<32x2xi32>)
  %v9 = "stablehlo.constant"() {value = dense<32> : tensor<i32>} : () -> (tensor<i32>)
  %v10 = "stablehlo.reduce"(%v8, %v9) ({
  ^bb0(%v11: tensor<i32>, %v12: tensor<i32>):
  %v13 = "stablehlo.minimum"(%v11, %v12) : (tensor<i32>, tensor<i32>) -> (tensor<i32>)
  "stablehlo.return"(%v13) : (tensor<i32>) -> ()
  }) {dimensions = array<i64: 0>} : (tensor<32x2xi32>, tensor<i32>) -> (tensor<2xi32>)
  %v14 = "stablehlo.convert"(%v10) : (tensor<2xi32>) -> (tensor<2xi64>)
  return %v14 : tensor<2xi64>
}
