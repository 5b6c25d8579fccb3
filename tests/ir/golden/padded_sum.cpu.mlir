func.func @main(%in0: tensor<8x3xf32>, %in1: tensor<1xi32>) -> (tensor<3xf32>) {
  %v0 = "stablehlo.reshape"(%in1) : (tensor<1xi32>) -> (tensor<i32>)
  %v1 = "stablehlo.optimization_barrier"(%in0) : (tensor<8x3xf32>) -> (tensor<8x3xf32>)
  %v2 = "stablehlo.constant"() {value = dense<0x0> : tensor<f32>} : () -> (tensor<f32>)
  %v3 = "stablehlo.iota"() {iota_dimension = 0 : i64} : () -> (tensor<8xi32>)
  %v4 = "stablehlo.broadcast_in_dim"(%v0) {broadcast_dimensions = array<i64>} : (tensor<i32>) -> (tensor<8xi32>)
  %v5 = "stablehlo.compare"(%v3, %v4) {comparison_direction = #stablehlo<comparison_direction LT>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<8xi32>, tensor<8xi32>) -> (tensor<8xi1>)
  %v6 = "stablehlo.broadcast_in_dim"(%v5) {broadcast_dimensions = array<i64: 0>} : (tensor<8xi1>) -> (tensor<8x3xi1>)
  %v7 = "stablehlo.broadcast_in_dim"(%v2) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<8x3xf32>)
  %v8 = "stablehlo.select"(%v6, %v1, %v7) : (tensor<8x3xi1>, tensor<8x3xf32>, tensor<8x3xf32>) -> (tensor<8x3xf32>)
  %v9 = "stablehlo.reduce"(%v8, %v2) ({
  ^bb0(%v10: tensor<f32>, %v11: tensor<f32>):
  %v12 = "stablehlo.add"(%v10, %v11) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)
  "stablehlo.return"(%v12) : (tensor<f32>) -> ()
  }) {dimensions = array<i64: 0>} : (tensor<8x3xf32>, tensor<f32>) -> (tensor<3xf32>)
  return %v9 : tensor<3xf32>
}
